"""Pictures show the numbers that the tables hold."""

import jax
import numpy as np
import pytest
from experiments import NAN, made_up
from PIL import Image
from probes import Clock, ClockParams

import jaxrl
from jaxrl import InputError
from jaxrl.envs import video
from jaxrl.loops.actor import Actor

GRID = [{"rate": rate, "loss": loss} for rate in (0.1, 0.001) for loss in ("mse", "huber")]


def texts(artists):
    return [artist.get_text() for artist in artists]


def test_curves_are_interquartile_means_with_diverged_runs_at_the_worst():
    figure = made_up([2, 4, 8, NAN]).plot()
    (line,) = figure.axes[0].lines
    assert line.get_xydata().tolist() == [[100, (1 + 2) / 2], [200, (2 + 4) / 2]]
    assert "1 diverged" in figure.get_suptitle()


def test_no_panel_shows_a_return_for_a_setting_that_diverged():
    curves, sensitivity = made_up([2, 4, NAN, NAN], [{"gamma": 0.5}, {"gamma": 1.0}]).plot().axes
    assert [np.isfinite(line.get_ydata()).any() for line in curves.lines] == [True, False]
    assert curves.get_legend().texts[1].get_text() == "gamma=1 (2 of 2 diverged)"
    assert sensitivity.lines[0].get_ydata().tolist() == [3, -np.inf]


def test_runs_that_log_at_different_steps_are_interpolated():
    result = made_up([4, 4])
    result.curves["step"] = [100, 200, 150, 250]
    assert result.plot().axes[0].lines[0].get_xydata().tolist() == [[150, 2.5], [200, 3.5]]


def test_a_grid_gets_a_heat_map_and_a_sensitivity_plot_for_each_name():
    panels = made_up([1, 1, 2, 2, 3, 5, 8, 8], GRID).plot().axes
    _, heat, rate, loss = (axes for axes in panels if axes.get_title())
    assert texts(heat.get_xticklabels()) == ["0.001", "0.1"]
    assert texts(heat.get_yticklabels()) == ["huber", "mse"]
    assert heat.images[0].get_array().tolist() == [[8, 2], [4, 1]]
    assert rate.lines[0].get_xydata().tolist() == [[0.001, 6.5], [0.1, 1.5]]
    assert texts(loss.get_xticklabels()) == ["mse", "huber"]
    assert loss.lines[0].get_ydata().tolist() == [2, 5]


def test_many_settings_are_all_drawn_and_the_highest_named():
    axes = made_up(range(12), [{"n": n} for n in range(12)]).plot(kind="curves").axes[0]
    assert sorted(line.get_ydata()[-1] for line in axes.lines) == list(range(12))
    assert texts(axes.get_legend().texts) == ["n=11", "n=10", "n=9", "n=8"]


def test_a_profile_and_labels_that_stay_text(tmp_path):
    labels = ["_hidden", r"$\nonsense{$ <b>"]
    results = dict(zip(labels, [made_up([0, 10]), made_up([10, 10])], strict=True))
    axes = jaxrl.plot(results, tmp_path / "profile.png", kind="profile").axes[0]
    assert [np.interp(5, *line.get_data()) for line in axes.lines] == [0.5, 1]
    assert texts(axes.get_legend().texts) == labels
    assert Image.open(tmp_path / "profile.png").format == "PNG"


@pytest.mark.parametrize(
    "options, message",
    [
        ({"kind": "heatmp"}, "Did you mean 'heatmap'"),
        ({"kind": "heatmap"}, "two swept names"),
        ({"metric": "train_retrn"}, "Did you mean 'train_return'"),
        ({"path": "plot.docx"}, "End its name with"),
        ({"path": "no/such/plot.png"}, "there is no folder"),
    ],
)
def test_a_plot_that_cannot_be_made(options, message):
    with pytest.raises(InputError, match=message):
        made_up([1, 2]).plot(**options)


def test_a_gif_shows_each_step_of_one_episode(tmp_path):
    def save(env):
        config = jaxrl.prediction.Config(network=jaxrl.MLP(()))
        run = jaxrl.make_train((env, ClockParams(terminate_at=3)), config, 9)
        state = jaxrl.prediction.init(jax.random.key(0), run.setup.task.spec, config)
        video.save_gif(tmp_path / "a.gif", Actor(run.setup, state), 0, jax.random.key(0))

    save(Clock(lambda time: jax.numpy.full((2, 4), 100 * time, "uint8")))
    with Image.open(tmp_path / "a.gif") as gif:
        shades = [gif.seek(i) or gif.convert("L").getpixel((0, 0)) for i in range(gif.n_frames)]
        assert (shades, gif.size) == ([0, 100, 200], (video.SIDE, video.SIDE // 2))
    with pytest.raises(InputError, match="cannot be drawn"):
        save(Clock())


def test_a_logarithmic_axis_has_plain_numbers():
    rates = np.geomspace(1e-4, 1, 13)
    figure = made_up(range(13), [{"rate": x} for x in rates]).plot(kind="sensitivity")
    assert "0.01" in texts(figure.axes[0].get_xticklabels())
