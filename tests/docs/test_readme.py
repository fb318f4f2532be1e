import sys

from tests.support.manual import ROOT, runs


@runs("README.md", make="make serve", model="def predict", infer="area/predict")
def test_the_first_screen_leads_to_a_model_of_ones_own(shell, make, model, infer):
    (shell.folder / ".venv").symlink_to(sys.prefix)
    already_set_up = f"make --file={ROOT}/Makefile --old-file=.venv/.base --just-print --silent"
    shell.run(shell.run(make, {"make": already_set_up}))

    (shell.folder / "models/area").mkdir()
    (shell.folder / "models/area/model.py").write_text(model)
    shell.server.wait_for_log("loaded 'area'")
    assert shell.run(infer) == "6.0"


@runs("docs/moving-from-triton.md", text="/path/to/models")
def test_a_repository_is_served_with_tritons_flag(shell, text):
    assert "0 errors" in shell.run(text, {"/path/to": shell.folder})
    assert shell.server.is_ready("add_sub")
