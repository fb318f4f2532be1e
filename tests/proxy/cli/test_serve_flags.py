import argparse
import dataclasses
from pathlib import Path

import pytest

from stubd.base.errors import ServingError
from stubd.base.settings import Settings
from stubd.cli.serve_flags import add_serve_flags, parse_texts, settings_from, unknown_flag_message

PARSER = argparse.ArgumentParser(prog="stubd serve", allow_abbrev=False)
add_serve_flags(PARSER)


def parse(line):
    return settings_from(PARSER.parse_args(line.split()))


def settings(flags):
    return parse(f"repo {flags}")[0]


def test_no_flags_give_the_default_settings():
    assert parse("repo") == (Settings(model_repository=[Path("repo")]), [])


def test_repositories_add_up_however_they_are_given():
    repositories = parse("a b --model-repository=c --model-store d")[0].model_repository
    assert sorted(repositories) == [Path(name) for name in "abcd"]


@pytest.mark.parametrize(
    ("flags", "addresses"),
    [
        ("", ("127.0.0.1", "127.0.0.1", "127.0.0.1")),
        ("--host=h", ("h", "h", "h")),
        ("--grpc-address=g --host=h", ("h", "g", "h")),
        ("--http-address=a", ("a", "127.0.0.1", "a")),
    ],
)
def test_addresses_follow_the_host_and_metrics_follow_http(flags, addresses):
    given = settings(flags)
    assert (given.http_address, given.grpc_address, given.metrics_address) == addresses


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ("--http-port 0", "http_port", 0),
        ("--http-port=1 --http-port=2", "http_port", 2),
        ("--cpu-fallback", "cpu_fallback", True),
        ("--cpu-fallback ON", "cpu_fallback", True),
        ("--reuse-http-port=1", "reuse_http_port", True),
        ("--exit-on-error=False", "exit_on_error", False),
        ("--exit-on-error 0", "exit_on_error", False),
        ("--log-verbose=true", "log_verbose", 1),
        ("--log-verbose=3", "log_verbose", 3),
        ("--log-format=iso8601", "log_format", "ISO8601"),
        ("--log-file=a.log", "log_file", Path("a.log")),
        ("--backend-directory=~/b", "backend_directory", Path.home() / "b"),
        ("--execute-timeout-seconds=0.5", "execute_timeout_seconds", 0.5),
        ("--model-control-mode=EXPLICIT --load-model=a --load-model=b", "load_model", ["a", "b"]),
        ("--metrics-config summary_quantiles=0.5:1,0.9:1", "metrics_config",
         {"summary_quantiles": "0.5:1,0.9:1"}),
        ("--backend-config=python,a=b=c --backend-config=d=e,f", "backend_config",
         {"python": {"a": "b=c"}, "": {"d": "e,f"}}),
        ("--rate-limit-resource=R:4 --rate-limit-resource=S:2:0", "rate_limit_resource",
         [("R", 4, None), ("S", 2, 0)]),
        ("--http-restricted-api=health,trace:key=a=b", "http_restricted_api",
         {"health": ("key", "a=b"), "trace": ("key", "a=b")}),
        ("--strict-model-config=true", "disable_auto_complete_config", True),
        ("--disable-auto-complete-config --strict-model-config=false",
         "disable_auto_complete_config", True),
        ("--response-cache-byte-size=64", "cache_config", {"local": {"size": "64"}}),
        ("--trace-config rate=5 --trace-file=t --trace-count -1", "trace_config",
         ["triton,file=t", "count=-1", "rate=5"]),
    ],
)  # fmt: skip
def test_a_flag_sets_its_field(flags, field, value):
    assert getattr(settings(flags), field) == value


def test_a_bare_boolean_does_not_swallow_the_repository(tmp_path):
    given, _ = parse(f"--cpu-fallback {tmp_path}")
    assert (given.cpu_fallback, given.model_repository) == (True, [tmp_path])


def test_a_bare_boolean_does_not_swallow_a_cloud_repository():
    given, _ = parse("--cpu-fallback s3://bucket/models")
    assert (given.cpu_fallback, given.cloud_repository) == (True, ["s3://bucket/models"])


def test_settings_given_as_text_are_read_as_their_variables_are():
    given = {"cpu_fallback": "false", "load_model": "a 'b c'", "max_requests": 3, "other": "1"}
    assert parse_texts(given) == given | {"cpu_fallback": False, "load_model": ["a", "b c"]}
    with pytest.raises(ValueError, match="max_requests: expected a whole number"):
        parse_texts({"max_requests": "many"})


def test_mutual_tls_implies_tls():
    assert Settings(grpc_use_ssl_mutual=True).grpc_use_ssl


@pytest.mark.parametrize(("cores", "loads"), [(1, 4), (8, 16)])
def test_twice_as_many_models_load_at_once_as_there_are_cores(monkeypatch, cores, loads):
    monkeypatch.setattr("stubd.base.settings.usable_cores", lambda: cores)
    assert Settings().model_load_thread_count == loads


def test_each_flag_without_meaning_gets_one_line():
    _, notes = parse(
        "repo --cuda-virtual-address-size=0:1 --cuda-virtual-address-size 1:1 --allow-sagemaker "
        "--backend-config=python,stub-timeout-seconds=5 --backend-config=python,thread-pool-size=2"
    )
    assert [note.split(" is ignored: ")[0] for note in notes] == [
        "--cuda-virtual-address-size",
        "--allow-sagemaker",
        "--backend-config=python,thread-pool-size",
    ]


def test_help_lists_every_setting_and_nothing_else():
    listed = {line.split()[0] for line in PARSER.format_help().split("\n") if line[:4] == "  --"}
    assert listed == {"--" + f.name.replace("_", "-") for f in dataclasses.fields(Settings)}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "no model repository"),
        ("r --http-port=65536", "invalid value '65536' for --http-port: expected a port"),
        ("r --grpc-port=-1", "expected a port"),
        ("r --http-port=8001", "--http-port and --grpc-port are both 8001"),
        ("r --exit-on-error=maybe", "expected true or false"),
        ("r --max-requests=1.5", "expected a whole number"),
        ("r --exit-timeout-secs=nan", "expected a number"),
        ("r --max-connections=0", "--max-connections must be above 0"),
        ("r --model-control-mode=auto", "expected one of none, poll, explicit"),
        ("r --load-model=a", "requires setting '--model-control-mode=explicit'"),
        ("r --model-control-mode=explicit --load-model=* --load-model=a", "ONLY startup model"),
        ("r --model-config-name=../a", "no space or slash"),
        ("r --http-header-forward-pattern=(", "expected a regular expression"),
        ("r --backend-config=python", "expected NAME,KEY=VALUE"),
        ("r --backend-config=python,stub-timeout-seconds=soon", "stub-timeout-seconds must be"),
        ("r --cache-config=redis,port=1", "--cache-config=local,size=BYTES"),
        ("r --rate-limit-resource=R", "expected NAME:COUNT"),
        ("r --grpc-restricted-protocol=helth:k=v", "expected one of health,"),
        ("r --http-restricted-api=trace:k=v --http-restricted-api=trace:k=w", "multiple groups"),
        ("r --grpc-use-ssl", "--grpc-use-ssl needs --grpc-server-cert"),
        ("r --http-use-ssl --http-server-cert=gone.pem", "gone.pem, which does not exist"),
    ],
)
def test_a_bad_value_or_combination_is_refused_with_the_cause(line, cause):
    with pytest.raises(ServingError) as caught:
        parse(line)
    assert cause in caught.value.message


def test_a_port_may_be_that_of_a_service_that_is_off():
    assert settings("--http-port=8001 --allow-grpc=false").http_port == 8001


def test_an_error_does_not_repeat_a_secret():
    with pytest.raises(ServingError) as caught:
        settings("--http-restricted-api=helth:key=hunter2")
    assert "hunter2" not in caught.value.message


@pytest.mark.parametrize(
    ("word", "advice"),
    [
        ("--http-prot=80", "'--http-prot'. Did you mean --http-port?"),
        ("--model_repository", "Did you mean --model-repository?"),
        ("--model-repo=a", "Did you mean --model-repository?"),
        ("--zzz", "See stubd serve --help."),
        ("more", "write --model-repository=more"),
    ],
)
def test_an_unknown_word_gets_the_nearest_flag(word, advice):
    _, (unknown,) = PARSER.parse_known_args(["repo", "--id=x", word])
    assert unknown_flag_message(PARSER, unknown).endswith(advice)
