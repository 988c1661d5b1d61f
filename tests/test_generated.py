import runpy

from support.server import ROOT


def test_configs_and_reference_pages_follow_the_declarations():
    files = runpy.run_path(ROOT / "tools" / "generate.py")["generated_files"]()
    stale = [str(path) for path, text in files.items() if path.read_text() != text]
    assert not stale, "run `make generated`"
