"""The server, as its clients see it."""

import concurrent.futures
import contextlib
import http.client
import json
import re
import shutil
import signal
import socket
import subprocess
import time

import numpy as np
import pytest

from MaxText import cli
from tests import kit
from tests.interop import folders

pytest.importorskip("uvicorn")
pytestmark = pytest.mark.slow
ALPHABET = "abcdefghijklmnopqrstuvwxyz"


@contextlib.contextmanager
def serving(run, **keys):
    keys = {"load_parameters_path": run, "jax_cache_dir": kit.JAX_CACHE, "serve_port": 0} | keys
    process = kit.start("serve", *kit.arguments(keys))
    try:
        lines = []
        for line in process.stdout:
            lines.append(line)
            if address := re.search(r"http://([\d.]+):(\d+)", line):
                break
        assert address, "".join(lines)
        yield address[1], int(address[2]), "".join(lines)
    finally:
        process.send_signal(signal.SIGTERM)
        kit.finish(process, 143)


@pytest.fixture(scope="module")
def server(trained):
    limits = {"serve_slots": 4, "serve_max_queue": 40, "serve_max_body_bytes": 50_000, "max_target_length": 20_000}
    with serving(trained, serve_api_key="key", **limits) as address:
        yield address


def send(server, body=None, path="/v1/completions", key="key"):
    connection = http.client.HTTPConnection(*server[:2], timeout=200)
    payload = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, payload, {"Authorization": f"Bearer {key}"})
    return connection


def ask(server, *arguments, **options):
    with contextlib.closing(send(server, *arguments, **options)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def choices(server, **body):
    status, text = ask(server, {"temperature": 0} | body)
    assert status == 200, text
    return json.loads(text)["choices"]


def test_32_clients_each_get_their_solo_answer(server):
    requests = [
        {"prompt": ALPHABET[: 1 + n % 20], "max_tokens": 3 + n % 9, "temperature": 3 * (n % 2), "seed": n}
        for n in range(32)
    ]
    solo = [choices(server, **request) for request in requests]
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        assert list(pool.map(lambda request: choices(server, **request), requests)) == solo
    assert (server[0], solo[0][0]["text"], solo[0][0]["finish_reason"]) == ("127.0.0.1", "bcd", "length")


def test_echoed_log_probabilities_equal_those_of_the_logits(server, trained):
    ids = [256, *b"abcxyz"]
    logprobs = choices(server, prompt=ids, max_tokens=1, echo=True, logprobs=2)[0]["logprobs"]
    logits = kit.load(trained).logits([ids])[0]
    expected = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    assert (logprobs["tokens"][:7], logprobs["token_logprobs"][0]) == (["<s>", *"abcxyz"], None)
    np.testing.assert_allclose(
        logprobs["token_logprobs"][1:], [*expected[range(6), ids[1:]], expected[6].max()], atol=1e-4
    )
    assert logprobs["top_logprobs"][4]["d"] == pytest.approx(expected[3].max(), abs=1e-4)


@pytest.mark.parametrize("top_p", [0, 1e-40])
def test_the_smallest_nucleus_is_the_likeliest_token(server, top_p):
    assert choices(server, prompt="abc", max_tokens=3, temperature=2, top_p=top_p)[0]["text"] == "def"


def test_the_token_that_was_drawn_is_among_the_alternatives_and_best_of_picks_by_likelihood(server):
    hot = {"prompt": "abc", "max_tokens": 4, "temperature": 3, "seed": 1, "logprobs": 0}
    candidates = [choice["logprobs"] for choice in choices(server, n=5, **hot)]
    for own in candidates:
        assert [list(top.values()) for top in own["top_logprobs"]] == [[value] for value in own["token_logprobs"]]
    ranked = sorted(candidates, key=lambda own: -np.mean(own["token_logprobs"]))
    assert [choice["logprobs"] for choice in choices(server, n=2, best_of=5, **hot)] == ranked[:2] != candidates[:2]


def test_a_bias_and_the_penalties_follow_their_formula(server, trained):
    nudges = {"logit_bias": {"122": 9}, "frequency_penalty": 1.5, "presence_penalty": 0.5}
    model = kit.load(trained)
    made = []
    for _ in range(8):
        counts = np.bincount(made, minlength=264)
        logits = model.logits([[256, *b"abc", *made]])[0, -1] - 1.5 * counts - 0.5 * (counts > 0)
        logits[122] += 9
        made.append(int(logits.argmax()))
        if made[-1] == 257:
            break
    expected = bytes(token for token in made if token < 256).decode()
    assert choices(server, prompt="abc", max_tokens=8, **nudges)[0]["text"] == expected != "defghijk"


def test_a_small_request_does_not_wait_for_all_of_a_large_one(server):
    large = {"prompt": "a", "n": 36, "max_tokens": 150, "logit_bias": {"257": -100}, "stream": True}
    with contextlib.closing(send(server, large)) as connection:
        connection.getresponse()
        assert choices(server, prompt="abc", max_tokens=2)[0]["text"] == "de"
        assert float(re.search(r"^maxloom_sequences_waiting (.*)", ask(server, path="/metrics")[1], re.M)[1]) > 0


@pytest.mark.parametrize(
    ("body", "options", "status", "cause"),
    [
        ({"prompt": "a"}, {"key": "wrong"}, 401, "API key"),
        ("{", {}, 400, "not valid JSON"),
        ('{"prompt": "\\ud800"}', {}, 400, "not valid JSON"),
        ({}, {}, 400, "prompt: Field required"),
        ({"prompt": [999]}, {}, 400, "ids from 0 to 263"),
        ({"prompt": "a", "max_tokens": 10**6}, {}, 400, "context of 20000"),
        ({"prompt": "a", "presence_penalty": 3}, {}, 400, "presence_penalty"),
        ({"prompt": "a", "n": 41}, {}, 400, "serve_max_queue=40"),
        ({"prompt": "a" * 60_000}, {}, 413, "serve_max_body_bytes=50000"),
        ({"prompt": "a"}, {"path": "/v1/embeddings"}, 404, "/v1/completions"),
        ({"messages": [{"role": "user", "content": "a"}]}, {"path": "/v1/chat/completions"}, 400, "no chat template"),
        (None, {"path": "/v1/models/other"}, 404, "The only model here"),
        ({"prompt": [0.5] * 9000}, {}, 400, "prompt: "),
        ({"prompt": "a", "logit_bias": {"264": 1}}, {}, 400, "logit_bias"),
        ({"prompt": "a", "n": 3, "best_of": 2}, {}, 400, "best_of"),
        ({"prompt": "a", "n": 40, "max_tokens": 9000, "logprobs": 20}, {}, 400, "log-probabilities"),
    ],
)
def test_a_bad_request_gets_its_cause_and_the_server_carries_on(server, body, options, status, cause):
    answer = ask(server, body, **options)
    assert answer[0] == status
    error = json.loads(answer[1])["error"]
    assert cause in error["message"] and error.keys() == {"message", "type", "param", "code"}
    assert choices(server, prompt="abc", max_tokens=2)[0]["text"] == "de"


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_slots(server, stream):
    def wait_for(line):
        for _ in range(600):
            if line in ask(server, path="/metrics")[1]:
                return
            time.sleep(0.05)
        pytest.fail(f"never saw {line}")

    def made():
        return float(re.search(r'maxloom_tokens_total\{kind="completion"\} (\S+)', ask(server, path="/metrics")[1])[1])

    choices(server, prompt="a")
    before = made()
    # At this temperature EOS comes once in about 260 tokens.
    leaving = send(server, {"prompt": "a", "max_tokens": 19_000, "n": 40, "temperature": 100, "stream": stream})
    wait_for("maxloom_sequences_running 4.0")
    assert ask(server, {"prompt": "a", "n": 30})[0] == 429
    leaving.close()
    wait_for("maxloom_sequences_running 0.0")
    wait_for("maxloom_sequences_waiting 0.0")
    assert made() - before < 40 * 100


def test_warm_up_and_the_profiler_port(trained):
    with socket.create_server(("127.0.0.1", 0)) as free, socket.create_server(("127.0.0.2", 0)) as other:
        port = free.getsockname()[1]
        address = other.getsockname()
    keys = {"serve_host": address[0], "serve_port": address[1]}
    keys |= {"enable_model_warmup": True, "enable_jax_profiler": True, "jax_profiler_port": port, "serve_slots": 4}
    with serving(trained, jax_debug_log_modules="jax._src.compiler", **keys) as server:
        assert "_run_layer" in server[2]  # It was compiled, or taken from the cache, before any request.
        assert server[:2] == address and "warmed up for prompts of up to 16 tokens" in server[2]
        assert ask(server, path="/health")[0] == 200
        socket.create_connection(("127.0.0.1", port)).close()


@pytest.mark.peer
def test_the_openai_client(server):
    client = pytest.importorskip("openai").OpenAI(base_url=f"http://{server[0]}:{server[1]}/v1", api_key="key")
    asked = {"model": client.models.list().data[0].id, "max_tokens": 8, "temperature": 0}
    answer = client.completions.create(prompt=["abc", "a"], stop="gh", **asked)
    assert [(choice.text, choice.finish_reason) for choice in answer.choices] == [("def", "stop"), ("bcdef", "stop")]
    *parts, last = client.completions.create(
        prompt="abc", stream=True, echo=True, logprobs=1, stream_options={"include_usage": True}, **asked
    )
    assert "".join(part.choices[0].text for part in parts) == "abcdefghijk"
    assert sum(len(part.choices[0].logprobs.tokens) for part in parts) == last.usage.total_tokens == 12


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("lm_eval"), reason="needs tests/requirements-peers.txt")
def test_lm_evaluation_harness_gets_the_log_likelihoods_of_the_logits(server, trained, tmp_path, monkeypatch):
    cases = [
        {"start": "abc", "options": ["def", "xyz"], "right": 0},
        {"start": "abcdefg", "options": ["a", "hijkl"], "right": 1},
    ]
    (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    task = {
        "task": "letters",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "cases.jsonl")}},
        "test_split": "test",
    }
    task |= {
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "options",
        "doc_to_target": "right",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "letters.yaml").write_text(json.dumps(task))
    assert cli.main(["export", f"load_parameters_path={trained}", f"export_path={tmp_path / 'hf'}"]) == 0
    model = (
        f"model={tmp_path / 'hf'},base_url=http://{server[0]}:{server[1]}/v1/completions,tokenizer_backend=huggingface"
    )
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    options = {
        "model": "local-completions",
        "model_args": model,
        "tasks": "letters",
        "include_path": tmp_path,
        "output_path": tmp_path,
    }
    subprocess.run(["lm_eval", "--log_samples", *(f"--{name}={value}" for name, value in options.items())], check=True)
    ours = kit.load(trained)
    samples = next(tmp_path.rglob("samples_*.jsonl")).read_text().splitlines()
    for case, sample in zip(cases, map(json.loads, samples), strict=True):
        for option, (theirs, _) in zip(case["options"], sample["filtered_resps"], strict=True):
            ids = list((case["start"] + option).encode())
            logits = ours.logits([ids])[0]
            logs = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[range(len(ids) - 1), ids[1:]]
            assert float(theirs) == pytest.approx(logs[-len(option) :].sum(), abs=1e-3)


def test_a_hugging_face_model_stops_at_any_id_of_its_generation_config(tmp_path):
    unstopped = folders.load(folders.write(tmp_path)).generate("w6 w7", max_new_tokens=4)[0].split()
    folders.write_files(tmp_path, {"generation_config.json": {"eos_token_id": [1, int(unstopped[1][1:])]}})
    with serving(tmp_path, dtype="float32") as address:
        [choice] = choices(address, prompt="w6 w7", max_tokens=4)
    assert (choice["text"].split(), choice["finish_reason"]) == (unstopped[:2], "stop")


def test_sigterm_ends_the_server_while_a_request_is_half_sent(trained):
    with socket.socket() as client, serving(trained) as server:  # On leaving, that waits for exit code 143.
        client.connect(server[:2])
        client.sendall(b'POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{"prompt"')
        assert ask(server, path="/health")[0] == 200
