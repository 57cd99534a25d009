import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deadreckon as dr
from deadreckon import stats
from deadreckon.report import series
from deadreckon.report.curves import across_seeds
from deadreckon.run.journal import to_line

JOURNAL = Path("metrics.jsonl")
VALUES = st.floats() | st.integers(-(2**70), 2**70) | st.booleans() | st.sampled_from(["3", "x"])
ROWS = st.builds(
    lambda step, values: {"step": step, **values},
    st.integers(0, 9),
    st.dictionaries(st.sampled_from(["a", "b", "é\ud800"]), VALUES),
)


@given(st.lists(ROWS, max_size=30))
def test_columns_hold_the_latest_number_of_each_step_in_order(rows):
    JOURNAL.write_text("".join(map(to_line, rows)))
    wanted = {}
    for row in rows:
        for name, value in row.items():
            if name != "step" and not isinstance(value, str):
                wanted.setdefault(name, {})[row["step"]] = float(value)
    columns, damaged = series.read_columns(JOURNAL)
    assert not damaged
    assert columns.keys() == wanted.keys()
    for name, line in columns.items():
        np.testing.assert_array_equal(line.T, sorted(wanted[name].items()))


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_journal_that_an_editor_saved_again_reads_the_same(encoding, end):
    text = end.join(['{"step": 1, "é": 2}', '{"step": 2, "é": 3}'])
    JOURNAL.write_bytes(text.encode(encoding))
    columns, damaged = series.read_columns(JOURNAL)
    assert (columns["é"].tolist(), damaged) == ([[1, 2], [2, 3]], 0)


def test_damaged_lines_are_counted_and_a_torn_last_line_is_not():
    JOURNAL.write_text('{"step":1,"a":2}\n\0\0\n[1]\n{"step":"x"}\n{"step":2,"a":3}\n{"step":3,"a')
    columns, damaged = series.read_columns(JOURNAL)
    assert (columns["a"].tolist(), damaged) == ([[1, 2], [2, 3]], 3)


@given(st.lists(st.floats(-9, 9), min_size=1, max_size=200), st.integers(4, 40))
def test_a_thinned_line_is_part_of_the_line_with_its_ends_and_extremes(values, points):
    steps, kept = series.thin(np.array([range(len(values)), values]), points)
    assert len(steps) <= points
    assert (np.diff(steps) > 0).all()
    assert kept.tolist() == [values[int(step)] for step in steps]
    assert (steps[0], steps[-1]) == (0, len(values) - 1)
    assert (kept.min(), kept.max()) == (min(values), max(values))


def test_a_long_series_keeps_every_separate_spike_and_where_it_diverged():
    values = np.random.default_rng(0).normal(size=30_000)
    spikes = np.arange(7, 29_000, 1_013)
    values[spikes] = 20 * (-1) ** np.arange(len(spikes))
    values[29_500:] = math.nan
    JOURNAL.write_text("".join(to_line({"step": s, "a": v}) for s, v in enumerate(values.tolist())))
    [line] = series.read_series(JOURNAL)[0].values()
    assert line.outline.shape[1] <= series.OUTLINE_POINTS
    assert set(spikes) <= set(line.outline[0])
    assert np.abs(line.trend[1]).max() < 1
    assert line.first_not_finite == 29_500
    assert math.isnan(line.last)


def test_a_curve_is_the_interquartile_mean_of_the_seeds_that_got_that_far():
    table = np.random.default_rng(0).normal(size=(12, 4))
    table[5:, 1] = table[2:, 2] = table[:, 3] = np.nan
    middle, band = across_seeds(table)
    for point, runs in enumerate([table[:, 0], table[:5, 1]]):
        assert middle[point] == pytest.approx(stats.interquartile_mean(runs))
        wanted = stats.interquartile_interval(runs)
        assert band[:, point] == pytest.approx(wanted, abs=0.1 * np.ptp(wanted))
    assert middle[2] == pytest.approx(table[:2, 2].mean())
    assert np.isnan([middle[3], *band[:, 2:].flat]).all()


def test_real_runs_of_a_users_own_loop_are_grouped_and_scored_while_one_is_open(cli):
    for seed in range(3):
        with dr.Run(f"runs/{seed}", config={"env_id": "Maze", "lr": 0.1}, seed=seed) as run:
            for step in run.steps(5):
                run.log(loss=1 / step, phase="warm-up", eval={"accuracy": seed + step})
            run.flush()
            report = json.loads(cli("report", "runs", "--json").out)
    [section] = report["environments"]
    assert (section["environment"], section["measure"]) == ("Maze", "last logged eval/accuracy")
    [setting] = section["settings"]
    assert (setting["count"], setting["iqm"]) == (3, 6)
