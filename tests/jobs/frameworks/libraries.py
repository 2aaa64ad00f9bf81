"""Libraries with optimizers or loops of their own. Each job tells its own counts, and the sum of its weights."""

import os
import sys

import numpy as np
import planted
import torch
from torch import nn

BATCH = 4
torch.manual_seed(0)
inputs, targets = torch.randn(8 * BATCH, 16), torch.randn(8 * BATCH, 1)


def reach_the_peak(*alive):
    global kept
    kept = alive, torch.ones(1 << 26)


def keras_fit():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(8), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(gradient_accumulation_steps=2), "mse")
    x, y = np.asarray(inputs), np.asarray(targets)
    model.fit(x, y, batch_size=BATCH, epochs=2, validation_data=(x[: 3 * BATCH], y[: 3 * BATCH]), verbose=0)
    reach_the_peak(model)
    return model, {"train": int(model.optimizer.iterations), "eval": 6}


def fastai_fit():
    from fastai.callback.training import GradientAccumulation
    from fastai.data.core import DataLoaders
    from fastai.data.load import DataLoader
    from fastai.learner import Learner

    pairs, model = list(zip(inputs, targets)), nn.Linear(16, 1)
    loaders = DataLoaders(DataLoader(pairs, bs=BATCH), DataLoader(pairs[: 3 * BATCH], bs=BATCH))
    learner = Learner(loaders, model, loss_func=nn.MSELoss(), cbs=[GradientAccumulation(2 * BATCH)])
    with learner.no_bar():
        learner.fit(2)
    reach_the_peak(learner)
    return model, {"train": learner.opt.state[model.weight]["step"], "eval": 6}


def train_and_evaluate():
    """The agent acts in eval mode before each update. Its evaluation is one episode, in the middle of a rollout."""
    import gymnasium
    from stable_baselines3 import A2C
    from stable_baselines3.common.callbacks import EvalCallback

    evaluation = EvalCallback(gymnasium.make("CartPole-v1"), eval_freq=22, n_eval_episodes=1, verbose=0)
    evaluation.eval_env.seed(0)
    agent = A2C("MlpPolicy", "CartPole-v1", n_steps=5, seed=0).learn(40, callback=evaluation)
    return agent.policy, {"train": 8, "eval": int(evaluation.last_mean_reward)}  # each step's reward is one


model, counts = globals()[sys.argv[1]]()
planted.tell(counts=counts, weights=sum(each.sum().item() for each in model.parameters()))
