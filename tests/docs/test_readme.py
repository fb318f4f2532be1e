import json
import sys

from tests.support.manual import ROOT, runs


@runs(
    "README.md", make="make serve", curl="add_sub/infer", model="def predict", infer="area/predict"
)
def test_the_first_screen_leads_to_an_answer_and_a_model_of_ones_own(
    shell, make, curl, model, infer
):
    (shell.folder / ".venv").symlink_to(sys.prefix)
    already_set_up = f"make --file={ROOT}/Makefile --old-file=.venv/.base --just-print --silent"
    shell.run(shell.run(make, {"make": already_set_up}))

    outputs = {each["name"]: each["data"] for each in json.loads(shell.run(curl))["outputs"]}
    assert outputs == {"OUTPUT0": [2, 3, 4, 5], "OUTPUT1": [0, 1, 2, 3]}

    (shell.folder / "models/area").mkdir()
    (shell.folder / "models/area/model.py").write_text(model)
    shell.server.wait_for_log("loaded 'area'")
    assert shell.run(infer) == "6.0"


@runs("README.md", text="/path/to/models")
def test_a_repository_is_served_with_tritons_flag(shell, text):
    assert "add_sub_0" in shell.run(text, {"/path/to": shell.folder})
