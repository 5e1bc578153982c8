"""Programs written against DJL give DJL's numbers, on one to four devices."""

import pytest

from commands import ENGINES, ROOT, trainbridge

PROGRAMS = {
    "Optimizers": ["default-adam", "adam-large-epsilon", "sgd-momentum-schedule", "sgd-decay-clip"],
    "WideRegression": ["wide"],
}


def results(text):
    lines = [line.split() for line in text.splitlines() if line.startswith("result ")]
    return [(name, [float(number) for number in numbers]) for _, name, *numbers in lines]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_ported_program_prints_what_djl_prints(classes, program, engine):
    expected = dict(results((ROOT / "tests/jvm/djl-programs/expected.txt").read_text()))
    printed = results(trainbridge("java", "-cp", classes, "OnEachCount", program, engine).stdout)
    assert (
        printed
        == [(name, pytest.approx(expected[name], abs=1e-4)) for name in PROGRAMS[program]] * 4
    )
