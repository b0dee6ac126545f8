# %% [markdown]
# # Dynamics, forward and inverse
#
# In the kinetic Ising model every spin is redrawn at each step, in the field that the
# others made at the step before. Its couplings need not be symmetric, so influence has
# a direction. We predict such a network's course, and then learn one from a recording.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxmf as mf
from jaxmf.plot import network_figure

key, rng = jax.random.key(0), np.random.default_rng(0)

# %% [markdown]
# ## The course of the means
#
# Naive mean field ignores the fluctuations of each field, and TAP takes them to be
# small. The Gaussian closure averages over them.

# %%
n, steps = 100, 30
drive = 0.5 * np.sin(np.arange(steps) / 2)[:, None] + rng.normal(0, 0.3, n)
model = mf.models.kinetic_sk(key, n, beta=1.2, field=drive)
truth = mf.simulated_moments(model, key, steps, 20_000, init=1).magnetization

_, axes = plt.subplots(figsize=(6, 3.2))
axes.plot(truth[:, 0], "k.", label="simulation")
errors = {}
for method in "naive", "tap", "gaussian":
    m = mf.evolve(model, steps, init=1, method=method).magnetization
    errors[method] = np.std(m - truth)
    axes.plot(m[:, 0], label=f"{method}: error {errors[method]:.3f}")
axes.set(xlabel="step", ylabel="mean of one spin")
axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
plt.show()
assert errors["gaussian"] < 0.01 < errors["tap"] < errors["naive"]

# %% [markdown]
# ## Where it stops holding
#
# With symmetric couplings a spin hears its own echo, and its field is no longer
# Gaussian. By default `evolve` runs a few trials beside the closure, and refuses an
# answer that they contradict.

# %%
for symmetry in 0, 1:
    model = mf.models.kinetic_sk(key, n, 1.2, drive[0], symmetry=symmetry)
    path = mf.evolve(model, steps, init=1, throw=False)
    print(f"symmetry {symmetry}: {path.status}")
    print(mf.compare(model, steps=steps, init=1))
    assert path.ok == (symmetry == 0)

# %% [markdown]
# ## The arrow of time
#
# In a steady state, the entropy production says how much likelier a path is than its
# reverse. It vanishes only for symmetric couplings.

# %%
symmetries = np.linspace(-1, 1, 9, dtype=np.float32)


def production(symmetry):
    model = mf.models.kinetic_sk(key, n, 0.3, 0.5, symmetry=symmetry)
    return mf.steady_state(model).entropy_production / n


rates = jax.vmap(production)(symmetries)
_, axes = plt.subplots(figsize=(4.5, 3))
axes.plot(symmetries, rates, "o-")
axes.set(xlabel="symmetry of J", ylabel="entropy production a spin")
plt.show()
assert (np.diff(rates) < 0).all()
assert abs(rates[-1]) < 1e-6

# %% [markdown]
# ## Who drives whom
#
# Ten neurons form a ring, and all see the same film 40 times. A fit that ignores the
# film takes their shared response for couplings. A field for each time cures that.

# %%
ring = 0.3 * np.roll(np.eye(10), 1, axis=0)
film = 0.8 * np.sin(np.arange(500) / 8)[:, None] + rng.normal(0, 0.2, 10)
recording = mf.simulate(mf.Kinetic(ring, film), key, 500, trials=40)

fits = [mf.fit_kinetic(recording, "sparse", stimulus=x) for x in (False, True)]
for fit in fits:
    score = fit.held_out.log_likelihood
    print(f"stimulus={fit.stimulus}: {len(fit.edges())} edges, held out {score:.3f}")
assert len(fits[0].edges()) > 30
assert np.array_equal(fits[1].coefficients().couplings != 0, ring != 0)
network_figure(fits[1])
