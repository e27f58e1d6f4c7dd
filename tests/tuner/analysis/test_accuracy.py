import json
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from servetune.kernels.gemm.routes import NativeGemm
from servetune.runtime.base.errors import BadInput
from servetune.runtime.models.source import ModelSource
from servetune.tuner.analysis.accuracy import matches_gsm8k
from servetune.tuner.traffic.questions import read_choice_questions
from servetune.tuner.worker.probes import Probes
from tiny_models import load

CSV = 'What is 1+1?,1,2,3,4,B\n"Pick, please",a;b,é,c,d,A\n'
JSONL = (
    '{"question": "What is 1+1?", "choices": [1, 2, 3, 4], "answer": 1}\n'
    '{"question": "Pick, please", "choices": ["a;b", "é", "c", "d"], "answer": "a"}\n'
)


@pytest.mark.parametrize(
    ("text", "answer", "right"),
    [
        ("3 + 4 = 7, so she makes $1,200.", "1200", True),
        ("It is 18.00 dollars", "18", True),
        ("18 at first, and 19 now", "18", False),
        ("10-3", "3", True),
        ("The change is -3.", "-3", True),
        ("No idea", "0", False),
    ],
)
def test_gsm8k_takes_the_last_number(text, answer, right):
    assert matches_gsm8k(text, answer) == right


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("q.jsonl", JSONL),
        ("q.csv", CSV),
        ("q.csv", 'answer,question,A,B,C,D,notes\nB,What is 1+1?,1,2,3,4\nA,"Pick, please",a;b,é,c,d,hard\n'),
        ("q.CSV", "\ufeffQuestion,A,B,C,D,Answer\r\n" + CSV.replace("\n", ",\r\n,,,,,\r\n")),
        ("q.csv", 'What is 1+1?;1;2;3;4;b\nPick, please;"a;b";é;c;d;A\n'),
    ],
)
def test_choice_files_as_people_save_them(name, saved, tmp_path):
    (tmp_path / name).write_bytes(saved.encode())
    questions = read_choice_questions(tmp_path / name).questions
    assert [(question.prompt, question.answer) for question in questions] == [
        ("What is 1+1?\nA. 1\nB. 2\nC. 3\nD. 4\nAnswer:", 1),
        ("Pick, please\nA. a;b\nB. é\nC. c\nD. d\nAnswer:", 0),
    ]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ("", "holds no question"),
        (CSV + "Pick, please,1,2,3,4,A\n", "line 3 has 7 cells"),
        (CSV + "Third?,1,2,3,4,E\n", "line 3 has the answer 'E'"),
        (CSV + "Third?,1,2,3,4,2\n", "line 3 has the answer '2'"),
        ("text,A,B,C,D,answer\n" + CSV, "line 1 must name the columns"),
        (CSV + '"Third?,1,2,3,4,A\n', "not CSV"),
    ],
)
def test_bad_choice_files(saved, message, tmp_path):
    (tmp_path / "q.csv").write_text(saved)
    with pytest.raises(BadInput, match=message):
        read_choice_questions(tmp_path / "q.csv")


def test_probes_score_as_transformers_does(configs, checkpoints, tmp_path):
    folder, file = checkpoints("qwen2"), tmp_path / "q.jsonl"
    source, reference = ModelSource(str(folder)), AutoModelForCausalLM.from_pretrained(folder)
    rows, letters = [], source.tokenizer("ABC")["input_ids"]
    for number in range(8):
        tokens = source.tokenizer(f"Question {number}?\nA. x\nB. y\nC. z\nAnswer: ")["input_ids"]
        chosen = int(reference(torch.tensor([tokens])).logits[0, -1, letters].argmax())
        rows.append(
            {"question": f"Question {number}?", "choices": list("xyz"), "answer": (chosen + (number < 2)) % 3}
        )
    file.write_text("\n".join(map(json.dumps, rows)))
    (config,) = configs(f"model.path={folder}", f"probes.multiple_choice={file}", "probes.logit_requests=1")
    top = int(reference(torch.tensor([[1, 2]])).logits[0, -1].argmax())
    worst = int(reference(torch.tensor([[1, 2, top]])).logits[0, -1].argmin())
    served = SimpleNamespace(prompt_token_ids=[1, 2], output_token_ids=[top, worst], is_argmax=True)
    figures = Probes(config, print).run(
        config, load(folder, torch.device("cpu")), NativeGemm("bf16"), [served]
    )
    assert figures == {"choice_accuracy": 0.75, "logit_agreement": 0.5, "logit_kl": 0}
