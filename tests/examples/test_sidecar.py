from tests.support.manual import ROOT, runs
from tests.support.shell import Shell


@runs("examples/sidecar/README.md", command="run.py", shown="stubd in front:")
def test_the_example_prints_what_its_readme_says(tritonserver, tmp_path, command, shown):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    printed = Shell(tmp_path).run(command).splitlines()
    assert [line for line in printed if not line.startswith("+")] == shown.splitlines()
