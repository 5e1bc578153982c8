import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import trainbridge as tb
from trainbridge.tuning.space import Space

TEXT = """{
  "rate": {"_type": "loguniform", "_value": [1e-4, 0.1]},
  "drop": {"_type": "uniform", "_value": [0, 0.5]},
  "layers": {"_type": "randint", "_value": [1, 4]},
  "source": {"_type": "choice", "_value": ["a//b,]", "größe", null]}
}"""
SAVED = {
    "plain": TEXT.encode(),
    "notepad": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": TEXT.encode("utf-16"),
    "comments": TEXT.replace("{\n", "{ // rates\n/* and\nmore */").encode(),
    "trailing commas": TEXT.replace("4]}", "4,],}").replace("}\n}", "}, // last\n}").encode(),
    "quoted numbers": TEXT.replace("1e-4", '"1e-4"').encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_is_read_as_people_save_it(tmp_path, way):
    (tmp_path / "search_space.json").write_bytes(SAVED[way])
    assert Space(tmp_path / "search_space.json").distributions == {
        "rate": FloatDistribution(1e-4, 0.1, log=True),
        "drop": FloatDistribution(0, 0.5),
        "layers": IntDistribution(1, 3),
        "source": CategoricalDistribution(["a//b,]", "größe", None]),
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1e-4", "0", 'entry "rate".*above 0'),
        ("[0, 0.5]", "[0.5]", 'entry "drop".*two finite numbers'),
        ("[1, 4]", "[1.5, 4]", 'entry "layers".*whole numbers'),
        ('"randint"', '"qnormal"', 'entry "layers".*the types are'),
        ('"_type": "uniform"', '"type": "uniform"', 'entry "drop".*_type'),
        ("null", '{"x": {"_type": "uniform"}}', 'entry "source".*inside a choice'),
        ('"drop"', '"rate"', '"rate" is there twice'),
        ("0.5]},", "0.5]}", "line 4"),
    ],
)
def test_the_entry_that_is_wrong_is_named(tmp_path, old, new, message):
    (tmp_path / "space.json").write_text(TEXT.replace(old, new), "utf-8")
    with pytest.raises(tb.TrainBridgeError, match=message):
        Space(tmp_path / "space.json")


def test_a_grid_needs_steps():
    assert Space({"x": FloatDistribution(0, 1, step=0.5)}).grid() == {"x": [0, 0.5, 1]}
    with pytest.raises(tb.TrainBridgeError, match='range of "x"'):
        Space({"x": FloatDistribution(0, 1)}).grid()
