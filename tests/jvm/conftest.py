import pytest

from commands import ROOT, compile_java


@pytest.fixture(scope="session")
def classes(tmp_path_factory):
    """The test programs, and DJL's with their imports changed, compiled against the jar."""
    folder = tmp_path_factory.mktemp("classes")
    for source in (ROOT / "tests/jvm/djl-programs").glob("*.java"):
        ported = source.read_text().replace("ai.djl.", "dev.trainbridge.")
        (folder / source.name).write_text(ported)
    ours = [*(ROOT / "tests/jvm/programs").glob("*.java"), ROOT / "benchmarks/Soak.java"]
    return compile_java([*folder.glob("*.java"), *ours], folder)
