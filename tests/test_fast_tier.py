"""slow.txt stays true as tests are renamed, and leaves no package out of `make check`."""

from tests.support.tiers import KEPT, SLOW, TESTS, is_wholly_slow


def exists(entry):
    name, _, function = entry.partition("::")
    path = TESTS / name
    return path.exists() and (not function or f"def {function}(" in path.read_text())


def test_each_line_of_the_list_names_something():
    assert [entry for entry in sorted(SLOW | KEPT) if not exists(entry)] == []


def test_each_package_of_the_proxy_has_a_test_in_the_fast_tier():
    packages = {init.parent.name for init in TESTS.parent.glob("proxy/stubd/*/__init__.py")}
    files = [file for file in TESTS.glob("proxy/*/**/test_*.py") if not is_wholly_slow(file)]
    assert packages - {file.relative_to(TESTS).parts[1] for file in files} == set()
