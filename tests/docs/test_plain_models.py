import json

from stubd.cli.plain_forms import FORMS
from tests.support.commands import run_stubd
from tests.support.manual import runs
from tests.support.models import write_models
from tests.support.plain import image_file
from tests.support.shell import Shell

ANSWERS = {
    "predict": "6.0",
    "batch": '{"label":"positive","score":2}',
    "image": '{"width":4,"height":2,"brightness":0.0}',
    "embed": '"embedding":[3.0,0.0,0.0,0.0,0.0]',
    "rerank": '"results":[{"index":1,"relevance_score":1.0',
    "chat": '"content":"hello there "',
}


@runs("docs/plain-models.md", area="def predict(", batch="Sentiment", chat="def chat", ask="curl")
def test_the_pages_models_and_those_of_stubd_new_answer(tmp_path, area, batch, chat, ask):
    code = {"area": area, "batch": batch, "chat": chat}
    write_models(tmp_path / "models", {name: {"model.py": each} for name, each in code.items()})
    (tmp_path / "photo.jpg").write_bytes(image_file(kind="JPEG"))
    commands = {}
    for form in FORMS:
        written = run_stubd("new", f"new-{form}", "--form", form, "--into", tmp_path / "models")
        commands[form] = written.stdout.splitlines()[-1]
    with Shell(tmp_path) as shell:
        assert shell.run(ask) == "6.0"
        for form, command in commands.items():
            assert ANSWERS[form] in shell.run(command)
        server = shell.server
        assert server.post("/v2/models/batch/predict", {"text": "good"}).json() == {"is_good": True}
        request = {"model": "chat", "prompt": "a b c", "max_tokens": 2}
        answer = server.post("/v1/completions", request).json()
        assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == (
            "length",
            5,
        )
        server.wait_for_log("\ncurl ")
        from_banner = server.log.partition("\ncurl ")[2].partition("\n")[0]
        assert json.loads(shell.run(f"curl {from_banner}")) == 2
