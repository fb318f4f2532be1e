import json
import sys

from tests.support.manual import ROOT, runs


@runs("README.md", make="make serve", curl="curl", model="class Triton", infer="infer double")
def test_the_first_screen_leads_to_an_answer_and_a_model_of_ones_own(
    shell, make, curl, model, infer
):
    (shell.folder / ".venv").symlink_to(sys.prefix)
    already_set_up = f"make --file={ROOT}/Makefile --old-file=.venv/.base --just-print --silent"
    shell.run(shell.run(make, {"make": already_set_up}))

    outputs = {each["name"]: each["data"] for each in json.loads(shell.run(curl))["outputs"]}
    assert outputs == {"OUTPUT0": [2, 3, 4, 5], "OUTPUT1": [0, 1, 2, 3]}

    (shell.folder / "models/double").mkdir()
    (shell.folder / "models/double/model.py").write_text(model)
    shell.server.wait_for_log("loaded 'double'")
    assert shell.run(infer) == "y INT64 [3] [2, 4, 6]\n"


@runs("README.md", text="/path/to/models")
def test_a_repository_is_served_with_tritons_flag(shell, text):
    assert "add_sub_0" in shell.run(text, {"/path/to": shell.folder})
