import pytest
import torch


@pytest.fixture
def dtype(device):
    """The interpreter's bf16 arithmetic is wrong, so there the same indexing runs in float32."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


@pytest.fixture(autouse=True)
def scalar_loop_bounds(monkeypatch):
    """Triton 3.6's interpreter takes int() of a one-element array, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter  # only once TRITON_INTERPRET is set

    patch_tensor = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patched)
