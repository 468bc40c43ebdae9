import pytest
from ignite.engine import Engine

from custom.handlers.convergence import Convergence


@pytest.mark.parametrize(
    ("source", "target", "epochs_run"),
    [
        pytest.param([1, 0.5] + [0.3] * 8, [0.2] * 10, 6, id="four steady epochs"),
        pytest.param([0.3, 0.36] * 5, [0.2] * 10, 10, id="one loss varies by 9%"),
        pytest.param([0.3, 0.32] * 5, [0.2] * 10, 4, id="one loss varies by 3%"),
        pytest.param([0.3] * 10, [1.09] * 10, 10, id="a plateau at guessing"),
    ],
)
def test_stopping_rule(source, target, epochs_run):
    def step(engine, batch):
        epoch = engine.state.epoch - 1
        engine.state.metrics = {"loss/source": source[epoch], "loss/target": target[epoch], "loss/validation": 0.4}

    engine = Engine(step)
    Convergence(classes=3).attach(engine)
    assert engine.run([0], max_epochs=10).epoch == epochs_run
