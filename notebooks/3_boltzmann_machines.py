# %% [markdown]
# # Training Boltzmann machines
#
# The gradient of the log-likelihood is the data's moments less the model's, and the
# model's moments are the gradient of log Z. So each way to find log Z is a learning
# rule.

# %%
import itertools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from scipy.special import logsumexp
from sklearn.datasets import load_digits

import jaxmf as mf
from jaxmf.plot import images_figure

key, rng = jax.random.key(0), np.random.default_rng(0)

# %% [markdown]
# ## Without hidden units
#
# A teacher of 12 spins draws the data. One student descends the loss with TAP's log Z.
# The other is `mf.fit`, which maximises the true likelihood and then checks that the
# model reproduces the data. TAP's error grows with the couplings, and no amount of data
# removes it.

# %%
n = 12
teacher = mf.models.sk(key, n, beta=0.3, field=0.3)
spins = mf.sample(teacher, jax.random.key(1), 50_000).spins
means, pairs = spins.mean(axis=0), spins.T @ spins / len(spins)
optimizer = optax.adam(0.005)


def loss(params):
    upper, theta = params
    J = jnp.triu(upper, 1) + jnp.triu(upper, 1).T
    log_z = mf.solve(mf.Ising(J, theta), mf.TAP()).log_z
    return log_z - jnp.sum(J * pairs) / 2 - theta @ means


@jax.jit
def step(params, state):
    updates, state = optimizer.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


params = jnp.zeros((n, n)), jnp.zeros(n)
state = optimizer.init(params)
for _ in range(300):
    params, state = step(params, state)

fit = mf.fit(spins)
assert fit.evidence.reproduced

# %%
each = np.triu_indices(n, 1)
true = teacher.beta * teacher.couplings.dense()[each]
learned = {"TAP's log Z": params[0][each], "mf.fit": fit.model.couplings.dense()[each]}
rms = {name: np.sqrt(np.mean((J - true) ** 2)) for name, J in learned.items()}
assert rms["mf.fit"] < 1.5 / np.sqrt(len(spins))  # sampling error alone
assert rms["mf.fit"] < rms["TAP's log Z"] < 0.4 * true.std()

_, axes = plt.subplots(figsize=(5, 3.6))
axes.axline((0, 0), slope=1, color="black", lw=1)
for name, J in learned.items():
    axes.plot(true, J, ".", label=f"{name}: rms error {rms[name]:.3f}")
axes.set(xlabel="the teacher's coupling βJ", ylabel="learned coupling")
axes.legend()
plt.show()

# %% [markdown]
# ## With hidden units
#
# Hidden units let a machine hold more than pair correlations. These restricted machines
# learn scikit-learn's 8 × 8 digits (Alpaydin and Kaynak), and differ only in how they
# find the model's moments. With 16 hidden units the test likelihood is exact.

# %%
images = rng.permutation(load_digits().data > 7)
train, test = images[:1500], images[1500:]

phases = {"naive mean field": "naive", "TAP": "tap", "sampled chains": "sampled"}
machines = {
    name: mf.fit_rbm(train, 16, key, method=method, penalty=1, progress=False).model
    for name, method in phases.items()
}
on = (train.sum(axis=0) + 0.5) / (len(train) + 1)
scores = {"independent pixels": np.log(np.where(test, on, 1 - on)).sum(axis=1).mean()}
for name, machine in machines.items():
    scores[name] = float(mf.hidden.log_likelihood(machine, test).mean)

_, axes = plt.subplots(figsize=(5.5, 2.2))
bars = axes.barh(list(scores), -np.array(list(scores.values())))
axes.bar_label(bars, fmt="%.1f", padding=-30, color="white")
axes.set_xlabel("minus the test log-likelihood, in nats (lower is better)")
plt.show()
assert min(scores, key=scores.get) == "independent pixels"
assert max(scores, key=scores.get) == "sampled chains"

# %% [markdown]
# Sampled chains train best, and are the default. NumPy confirms their score by summing
# over all 2¹⁶ hidden states.

# %%
rbm = machines["sampled chains"]
W, a, b = (np.asarray(x) for x in (rbm.weights, rbm.visible_bias, rbm.hidden_bias))
hidden = np.array(list(itertools.product([0, 1], repeat=16)))
log_z = logsumexp(hidden @ b + np.logaddexp(0, hidden @ W.T + a).sum(axis=1))
log_p = test @ a + np.logaddexp(0, test @ W + b).sum(axis=1) - log_z
assert abs(log_p.mean() - scores["sampled chains"]) < 0.01

# %% [markdown]
# A trained machine fills in what it is not shown, here by TAP.

# %%
missing = rng.random(test.shape) < 0.4
damaged = np.where(missing, np.nan, test)
restored = mf.hidden.reconstruct(rbm, damaged)

wrong, guessed = (((p > 0.5) != test)[missing].mean() for p in (restored, on))
print(f"Wrong: {wrong:.0%} of missing pixels; by their commonest value, {guessed:.0%}")
assert wrong < 0.75 * guessed
rows = {"test digits": test, "40% missing (red)": damaged, "restored": restored}
images_figure(rows, (8, 8))
