"""Echo, batches and embeddings on a real server process, against transformers and lm-evaluation-harness."""

import json

import openai
import pytest
import torch
import transformers

from tests.helpers.serving import serve
from tests.helpers.support import SMOLLM2, download

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # OpenAI's client, of completions

QUESTIONS = [
    ("What colour is the sky?", ["blue", "dark green", "a loud noise"], 0),
    ("What is two plus two?", ["five", "four", "twenty-two"], 1),
    ("What do bees make?", ["steel", "milk", "honey"], 2),
    ("What is the capital of France?", ["Paris", "Köln", "北京"], 0),
    ("Which of these can fly?", ["a stone", "a bird", "a fish"], 1),
    ("How many legs has a spider?", ["two", "six", "eight"], 2),
    ("What is frozen water called?", ["ice", "steam", "sand"], 0),
]


@pytest.fixture(scope="module")
def folder():
    return download(SMOLLM2)


@pytest.fixture(scope="module")
def served(folder):
    with serve("ar", folder, "model.max_len=256", "server.max_export_mb=1", "server.max_queue=8") as served:
        yield served
        served.wait_until_idle()
        assert "Traceback" not in served.log()


@pytest.fixture(scope="module")
def reference(folder):
    """Gives a text's ids, and transformers' log-probabilities and final hidden states for it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def run(text):
        ids = tokenizer.encode(text)
        output = model(torch.tensor([ids]), output_hidden_states=True)
        return ids, output.logits[0].log_softmax(1), output.hidden_states[-1][0]

    return run


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_gives_the_prompt_and_its_logprobs_whole_and_streamed(served, reference, max_tokens):
    text = "<|im_start|>One, 二, three<|im_end|> four,"
    ids, expected, _ = reference(text)
    fields = {"model": "m", "echo": True, "max_tokens": max_tokens, "temperature": 0}
    create = served.openai.completions.create
    whole = create(**fields, prompt=[text, ids], logprobs=2)
    assert whole.choices[0].logprobs.tokens == whole.choices[1].logprobs.tokens
    choice = whole.choices[0]
    logprobs = choice.logprobs
    plain = create(**fields | {"echo": False}, prompt=text).choices[0].text
    assert choice.text == text + plain == "".join(logprobs.tokens) == create(**fields, prompt=ids).choices[0].text
    assert (len(logprobs.tokens), choice.finish_reason) == (len(ids) + max_tokens, "length")
    assert logprobs.text_offset == [len("".join(logprobs.tokens[:n])) for n in range(len(logprobs.tokens))]
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    scores = [expected[position, token_id].item() for position, token_id in enumerate(ids[1:])]
    assert logprobs.token_logprobs[1 : len(ids)] == pytest.approx(scores, abs=1e-3)
    best = [max(top.values()) for top in logprobs.top_logprobs[1 : len(ids)]]
    assert best == pytest.approx(expected[:-1].amax(1).tolist(), abs=1e-3)

    pieces = [chunk.choices[0] for chunk in create(**fields, prompt=text, logprobs=2, stream=True)]
    assert "".join(piece.text for piece in pieces) == choice.text
    assert [x for piece in pieces for x in piece.logprobs.text_offset] == logprobs.text_offset
    streamed = [x for piece in pieces for x in piece.logprobs.token_logprobs]
    assert streamed == pytest.approx(logprobs.token_logprobs, abs=1e-3)

    own = create(model="m", prompt=text, max_tokens=max_tokens, extra_body={"prompt_logprobs": 0}).choices[0]
    assert [entry and entry[0]["logprob"] for entry in own.prompt_logprobs] == pytest.approx([None, *scores], abs=1e-3)


def test_echo_reports_a_stop_token_so_that_scorers_can_count_from_the_end(served):
    fields = {"prompt": [5, 600, 700], "max_tokens": 1, "logit_bias": {"2": 100}}
    [choice] = served.openai.completions.create(model="m", **fields, echo=True, logprobs=1).choices
    assert (choice.finish_reason, len(choice.logprobs.token_logprobs), choice.logprobs.tokens[-1]) == ("stop", 4, "")


@pytest.mark.extended
def test_the_evaluation_harness_gives_the_scores_of_its_own_backend(served, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # it would report even a local file's use
    import lm_eval
    from lm_eval.tasks import TaskManager

    data = tmp_path / "questions.json"
    data.write_text(json.dumps([{"question": q, "choices": choices, "label": n} for q, choices, n in QUESTIONS]))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }

    def evaluate(backend, **options):
        settings = {"task_manager": TaskManager(include_defaults=False), "batch_size": 32, "bootstrap_iters": 0}
        output = lm_eval.simple_evaluate(backend, options, [task], device="cpu", **settings)
        return output["results"]["questions"], [x for row in output["samples"]["questions"] for [x] in row["resps"]]

    url = f"{served.url}/v1/completions"
    scores, ours = evaluate("local-completions", model=str(folder), base_url=url, tokenizer_backend="huggingface")
    expected_scores, theirs = evaluate("hf", pretrained=str(folder), dtype="float32")
    assert scores == expected_scores
    assert [is_greedy for _, is_greedy in ours] == [is_greedy for _, is_greedy in theirs]
    assert [x for x, _ in ours] == pytest.approx([x for x, _ in theirs], abs=1e-3)
    assert len(ours) == 21


def test_embeddings_are_pooled_final_states_of_unit_length(served, reference):
    texts = ["A cat sat.", "你好", "One"]
    outputs = [reference(text) for text in texts]
    ids = [output[0] for output in outputs]
    last = torch.stack([hidden[-1] for _, _, hidden in outputs])
    mean = torch.stack([hidden.mean(0) for _, _, hidden in outputs])
    for fields, pooled in [
        ({"input": texts}, last),
        ({"input": ids * 7, "encoding_format": "float"}, last.repeat(7, 1)),
        ({"input": texts[0], "dimensions": 8}, last[:1, :8]),
        ({"input": ids[0], "extra_body": {"pooling": "mean"}}, mean[:1]),
        ({"input": texts, "extra_body": {"pooling": "mean"}}, mean),
    ]:
        response = served.openai.embeddings.create(model="m", **fields)
        vectors = torch.tensor([entry.embedding for entry in response.data])
        torch.testing.assert_close(vectors, pooled / pooled.norm(dim=1, keepdim=True), atol=1e-4, rtol=0)
        assert [entry.index for entry in response.data] == list(range(len(pooled)))
    assert response.usage.prompt_tokens == response.usage.total_tokens == sum(map(len, ids))


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("embeddings", {"input": "Hi", "dimensions": 577}, "at most 576"),
        ("embeddings", {"input": []}, "empty"),
        ("embeddings", {"input": ["Hi", ""]}, "empty"),
        ("embeddings", {"input": ["Hi"] * 2049}, "2,048"),
        ("completions", {"prompt": ["Hi"] * 129, "n": 16}, "2,048"),
        ("completions", {"prompt": ["Hi"] * 2000, "stop_token_ids": [9] * 5000}, "too large to repeat"),
        ("completions", {"prompt": ["Hi"] * 800, "logprobs": 20, "max_tokens": 250}, "4,000,000 logprobs"),
        ("completions", {"prompt": "Hi", "export": ["logits"], "max_tokens": 6}, "server.max_export_mb"),
        ("completions", {"prompt": [9] * 15, "export": ["hidden.*"], "max_tokens": 0}, "server.max_export_mb"),
        ("completions", {"prompt": [[9] * 30] * 17, "export": ["hidden"], "max_tokens": 0}, "server.max_export_mb"),
    ],
)
def test_too_much_is_refused_before_anything_runs(served, route, fields, cause):
    finished = served.metric("requests_total")
    response = served.http.post(f"/v1/{route}", json=fields)
    assert (response.status_code, served.metric("requests_total")) == (400, finished)
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "name", "shape"),
    [
        ({"prompt": "Hi", "export": ["logits"], "max_tokens": 5}, "logits", [5, 49152]),
        ({"prompt": [9] * 15, "export": ["hidden.*"], "export_positions": "last"}, "hidden.30", [1, 576]),
        ({"prompt": [9] * 120, "export": [f"hidden.{n}" for n in range(4)]}, "hidden.3", [120, 576]),
    ],
)
def test_small_exports_and_a_few_layers_of_any_length_are_sent(served, fields, name, shape):
    response = served.http.post("/v1/completions", json={"max_tokens": 0, "ignore_eos": True} | fields)
    assert response.json()["choices"][0]["tensors"][name]["shape"] == shape


def test_a_batch_takes_places_in_the_queue_and_lets_others_pass(served):
    create = served.openai.completions.create
    fields = {"model": "m", "max_tokens": 200, "extra_body": {"ignore_eos": True}}
    with create(**fields, prompt=["Hi"] * 600, stream=True):
        assert served.metric("connections") == 38
        with pytest.raises(openai.RateLimitError):
            create(**fields, prompt=["Hi"] * 40)
        assert create(model="m", prompt="Hi", max_tokens=1).usage.completion_tokens == 1
        assert served.metric("waiting") > 500
    served.wait_until_idle()
