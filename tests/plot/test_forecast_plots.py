import numpy as np
import pandas as pd
import pytest

from ukpjax import plot


def test_forecast_and_truth_start_one_step_after_the_past():
    ax = plot.forecast([[5], [6]], [3, 4], past=[1, 2], names=["_x"])
    assert ax.lines[0].get_xydata().tolist() == [[-1, 1], [0, 2], [1, 3], [2, 4]]
    assert ax.lines[1].get_xydata().tolist() == [[1, 5], [2, 6]]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_x forecast", "_x truth"]


def test_forecast_needs_no_truth_but_refuses_other_variables():
    assert len(plot.forecast(np.ones((4, 3))).get_legend().get_texts()) == 3
    with pytest.raises(ValueError, match=r"`truth` has shape \(4, 2\)"):
        plot.forecast(np.ones((4, 3)), np.ones((4, 2)))


def test_bands_and_paths_are_drawn_against_dates():
    days = pd.date_range("2024-01-01", periods=5, tz="Europe/Paris")
    frame = pd.DataFrame({"load": np.arange(5.0)}, days)
    ax = plot.forecast(frame[3:], std=[1, 2], past=frame[:3][::-1], paths=np.ones((4, 2, 1)))
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose([heights.min(), heights.max()], [4 - 3.29, 4 + 3.29], atol=1e-3)
    assert ax.lines[0].get_ydata().tolist() == [0, 1, 2]
    assert list(ax.lines[1].get_xdata()) == list(days[3:].tz_localize(None))
    assert len(ax.lines) == 3 + 4
    assert ax.get_legend().get_texts()[-1].get_text() == "load 90%"
    with pytest.raises(ValueError, match=r"`std` has shape \(3,\)"):
        plot.forecast(frame[3:], std=[1, 2, 3])


def test_years_newest_first_are_drawn_in_order():
    past, ahead = pd.Series([3.0, 2.0, 1.0], [2022, 2021, 2020]), pd.Series([4.0], [2023])
    known, predicted = plot.forecast(ahead, past=past).lines[:2]
    assert known.get_xydata().tolist() == [[2020, 1], [2021, 2], [2022, 3]]
    assert predicted.get_xydata().tolist() == [[2023, 4]]
