"""Optuna's own tables, which lie beside ours."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import optuna
from optuna.exceptions import StorageInternalError as OptunaFailed

__all__ = ["OptunaFailed", "OptunaStorage"]

optuna.logging.set_verbosity(optuna.logging.ERROR)


class OptunaStorage:
    def __init__(
        self,
        url: str,
        engine_options: dict[str, Any] | None = None,
        guarded: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Every use of `storage` belongs inside `guarded()`, which explains a failure of the database."""
        template = url.replace("{", "%7B").replace("}", "%7D")  # Optuna takes it for a format string
        self.storage = optuna.storages.RDBStorage(template, engine_kwargs=dict(engine_options or {}))
        self.guarded = guarded

    def has_study(self, name: str) -> bool:
        with self.guarded():
            try:
                self.storage.get_study_id_from_name(name)
            except KeyError:
                return False
        return True

    def close(self) -> None:
        self.storage.remove_session()
        self.storage.engine.dispose()
