import logging
import re
import traceback
from dataclasses import asdict, field, fields, make_dataclass
from pathlib import Path

import pytest
import yaml

import ninefold as api
from ninefold.cli import composing
from ninefold.core import redaction
from ninefold.core.errors import RunError, ServiceLost
from ninefold.core.redaction import redacted
from ninefold.pipeline.config import Config
from support.runs import ONE_CELL, compose

# Each gives the secret `{s}`, which is also in the variables SERVICE_API_KEY and HANDLE.
NAMED_WAYS = [
    "+envs.a.user=${{oc.env:SERVICE_API_KEY}}",
    "+envs.a.header='Bearer ${{oc.env:SERVICE_API_KEY}} now'",
    "+envs.a.password=${{oc.env:HANDLE}}",
    "+envs.a.api_key={s}",
    "+envs.a={{options:{{token:{s}}}}}",
    "+envs.a.api_keys=[{s},{s}2]",
    "+envs.a.headers.X-Api-Key={s}",
    "+harness.modules.m.password={s}",
    "+envs.a.environment.DB_PASSWORD={s}",
    "+envs.a.command=[server,--token,{s},'--api-key={s}']",
    "+envs.a.database='host=db password={s}'",
    "+envs.a.url=https://me:{s}@mcp.invalid/mcp",
    "judge.url=https://judge.invalid/v1?version=2&api-key={s}",
    "teacher.url=https://{s}@teacher.invalid/v1",
    "sandbox.url=https://me:${{oc.env:HANDLE}}@sandbox.invalid",
    "rollout.vllm.urls=['http://me:{s}@vllm.invalid:8000']",
    "ray.address=ray://ray.invalid:10001?token={s}",
]
# Nothing but the value says that these are secrets.
UNNAMED_WAYS = [
    "+envs.a.account=${{oc.env:HANDLE}}",
    "+envs.a={{first:'${{oc.env:HANDLE}}',second:'id=${{.first}};'}}",
    "+envs.a.environment.ACCOUNT={s}",
    "+envs.a.github_token={s}",
    "+envs.a.api_keys.openai={s}",
    "+envs.a.auth.bearer={s}",
    "+envs.a.command=[remote,--header,'Authorization: Bearer {s}']",
    "+envs.a.command=[remote,'--header=X-Api-Key:{s}']",
    "judge.url=https://judge.invalid/${{oc.env:HANDLE}}/v1",
]
LONG = ("Zq7-first-Xv91", "Zq7-other-Xv92")


def compose_sections(word):
    """The section of a run's config that `word` sets, and `envs`. It takes a third as long as the whole config."""
    names = {"envs", re.match(r"\+?(\w+)", word)[1]}
    kept = [each for each in fields(Config) if each.name in names]
    copies = [
        (each.name, each.type, field(default=each.default, default_factory=each.default_factory)) for each in kept
    ]
    return composing.compose("plain", make_dataclass("Sections", copies), [word])


@pytest.fixture(autouse=True)
def no_earlier_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_by_key", {})
    monkeypatch.setattr(redaction, "_in_text", {})


@pytest.fixture
def give(monkeypatch):
    def override(way, secret):
        for name in ("SERVICE_API_KEY", "HANDLE"):
            monkeypatch.setenv(name, secret if name in way else "")
        return way.format(s=secret)

    return override


@pytest.mark.parametrize("way", NAMED_WAYS + UNNAMED_WAYS)
def test_a_secret_is_replaced_by_what_stays_the_same_when_it_changes(give, way):
    shown = []
    for secret in (LONG[0], "zqx" if way in NAMED_WAYS else LONG[1]):
        config = asdict(compose_sections(give(way, secret)))
        shown.append(redacted(config))
        assert secret in str(config)
        assert secret not in str(shown[-1])
        # A fingerprint holds the parts of a config without their places.
        assert secret not in str(redacted(list(config["envs"].values())))
    assert all(each == shown[0] == redacted(each) for each in shown)
    assert LONG[0] not in redacted(f"KeyError: {LONG[0]!r}")


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("seed=${oc.env:VALUE}", "2"),
        ("model=${oc.env:VALUE}", "org/Model-360M"),
        ("data.general=${oc.env:VALUE}/x.csv", "/absent/data-02"),
        ("rl.optim.lr=${oc.env:VALUE}", "0.000025"),
        ("+envs.a.threshold=${oc.env:VALUE}", "1e-3"),
        ("+envs.a.mode=${oc.env:VALUE}", "difficult"),
        ("+envs.a.file=${oc.env:VALUE}/x.csv", str(Path(__file__).parent)),
        ("+envs.a.judge_model=${oc.env:VALUE}", "gpt-4o-2024-08-06"),
        ("+envs.a.environment.LEVEL={}", "easy"),
        ("+envs.a.answer_key={}", "reference_answer"),
        ("+envs.a.answer_key={}", "answer_v2"),
        ("+envs.a.rubric=${oc.env:VALUE}", "v2"),
        ("+envs.a.prompt='{}'", "Never say the password: anywhere."),
        ("+envs.a.stop_token='{}'", "<|end_of_turn_1|>"),
        ("+envs.a.max_tokens={}", "20000000"),
        ("+envs.a.url='http://a.invalid/?key={}'", "date"),
    ],
)
def test_a_setting_is_recorded_as_it_is(monkeypatch, word, value):
    monkeypatch.setenv("VALUE", value)
    config = asdict(compose_sections(word.replace("{}", value)))
    assert redacted(config) == config


@pytest.mark.parametrize("secret", ["1", "true", "max", "password", "12345678"])
def test_a_short_or_common_secret_is_left_in_other_text(give, secret):
    config = compose(give("+envs.a.password=${{oc.env:HANDLE}}", secret), "seed=1")
    assert redacted(config.envs) == {"a": {"password": "${oc.env:HANDLE}"}}
    data = {"effort": secret, "reply": f"It is {secret}. See http://you:{secret}@a.invalid", "token": "the"}
    assert redacted(data) == data
    assert redacted(config) == asdict(config) | {"envs": redacted(config.envs)}


def test_a_variable_that_a_setting_reads_too_is_a_setting(monkeypatch):
    monkeypatch.setenv("BASE", "org/Model-135M")
    config = compose("model=${oc.env:BASE}", "+envs.a.tokenizer=${oc.env:BASE}")
    assert redacted(config) == asdict(config)


def test_a_secret_in_a_config_that_was_stored_earlier_is_replaced_too():
    stored = {"keys": {"envs.a.api_key": "old", "judge.url": "http://me:old@judge.invalid", "seed": 1}}
    assert "old" not in str(redacted(stored))


@pytest.mark.parametrize(
    ("flags", "secret"), [("--cfg job", LONG[0]), ("--cfg all --resolve", "zqx"), ("--info config", "zqx")]
)
def test_hydras_listings_show_no_secret(ninefold, give, flags, secret):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/own.yaml").write_text(f"# @package _global_\nenvs: {{b: {{token: {secret}3}}}}\n")
    words = [f"+envs.a.api_key={secret}", f"+envs.a.api_keys=[{secret},{secret}2]"]
    words += [f"+envs.a.command=[server,--token,{secret}4,--fast]", f"judge.url=https://judge.invalid?api-key={secret}"]
    words += [give("+envs.a.header='Bearer ${{oc.env:SERVICE_API_KEY}} now'", secret)]
    status, out, errors = ninefold("run", "--config-dir", "conf", *flags.split(), "experiment=own", *words)
    assert (status, "judge.invalid" in out, secret in out + errors) == (0, True, False)
    if flags == "--cfg job":
        assert yaml.safe_load(out)["envs"]["b"] == {"token": "<secret>"}


@pytest.mark.parametrize(
    "way",
    [
        "envs.a.api_key={s}",
        "judge.api_key={s}",
        "+envs.a={{api_key:{s}",
        "seed=${{oc.env:SERVICE_API_KEY}}",
        "rollout.vllm.urls=['vllm://me:{s}@vllm.invalid']",
    ],
)
def test_an_error_about_bad_input_quotes_no_secret(ninefold, give, way):
    word = give(way, LONG[0])
    status, out, errors = ninefold("check", "experiment=smoke", *ONE_CELL, word)
    assert (status, LONG[0] in out + errors) == (2, False)
    with pytest.raises(api.InputError) as caught:
        api.check("experiment=smoke", *ONE_CELL, word)
    assert LONG[0] not in "".join(traceback.format_exception(caught.value))


def test_an_endpoint_that_quotes_its_key_is_not_repeated(ninefold, endpoint, monkeypatch):
    monkeypatch.setenv("HANDLE", LONG[0])
    endpoint.reply = lambda request: (401, f"Incorrect key: {request['key']}")
    words = ["teacher.model=big", f"teacher.url={endpoint.url}", "teacher.key_variable=HANDLE"]
    status, _, errors = ninefold("check", "experiment=smoke", *ONE_CELL, *words)
    assert (status, "Incorrect key: Bearer ${oc.env:HANDLE}" in errors) == (2, True)


@pytest.mark.parametrize(("error", "raised"), [(KeyError, RuntimeError), (ServiceLost, RunError)])
def test_logs_and_tracebacks_of_a_python_call_show_no_secret(monkeypatch, caplog, error, raised):
    def fail(config):
        logging.getLogger("their.library").warning("Sending %s", config.envs)
        raise error(config.envs["a"]["api_key"])

    monkeypatch.setattr("ninefold.pipeline.checks.preflight.prepare", fail)
    with pytest.raises(raised, match="<secret>") as caught:
        api.run(f"+envs.a.api_key={LONG[0]}")
    assert "Sending" in caplog.text
    assert LONG[0] not in caplog.text + "".join(traceback.format_exception(caught.value))


def test_a_sweep_over_secrets_leaves_them_in_no_folder_name_and_no_file(ninefold, monkeypatch):
    folders = []
    monkeypatch.setattr("ninefold.cli.commands.run.run", lambda config, _: folders.append(config.run_dir))
    assert ninefold("run", "--multirun", "experiment=smoke", "+envs.a.api_key=zqx,zqy")[0] == 0
    assert (len(set(folders)), "zq" in str(folders)) == (2, False)
    assert ninefold("run", "--multirun", "experiment=smoke", "+envs.a.api_key=zqx", "seed=1,x")[0] == 2
    assert [path for path in Path().rglob("*") if path.is_file()] == []
