# %% [markdown]
# # Susceptibilities by `grad`, ensembles by `vmap`
#
# A solve is a differentiable function of its model, so a response is a derivative. An
# ensemble is a `vmap` over random keys. Here both meet the replica theory of the
# Sherrington-Kirkpatrick (SK) spin glass.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmf as mf

n, field, key = 256, 0.5, jax.random.key(0)

# %% [markdown]
# ## One sample
#
# One `grad` gives a spin's susceptibility to every field, `χ_ij = dm_i/dθ_j`. It comes
# from the fixed-point equation, not from the solver's steps. It should equal β times
# the covariance of the spins, which Monte Carlo measures with no approximation.

# %%
model = mf.models.sk(key, n, beta=0.7, field=field)


def magnetization(theta, model):
    return mf.solve(model.replace(theta=theta), mf.TAP()).magnetization


chi = jax.jit(jax.grad(lambda theta: magnetization(theta, model)[0]))(model.theta)
draws = mf.sample(model, jax.random.key(1), 20_000, pairs=True)
assert draws.ok

others = slice(1, None)
sampled = model.beta * draws.covariance[0, others]
stderr = model.beta * draws.covariance_stderr[0, others]
assert np.std(chi[others] - sampled) < 0.1 * np.std(sampled)

_, axes = plt.subplots(figsize=(5, 3.5))
axes.axline((0, 0), slope=1, color="black", lw=1, label="equal")
axes.errorbar(chi[others], sampled, stderr, fmt=".", label="each other spin j")
axes.set(xlabel="$dm_0 / dθ_j$, by TAP", ylabel="β cov($s_0, s_j$), by sampling")
axes.legend()
plt.show()

# %% [markdown]
# ## An ensemble
#
# Write the measurement for one draw of the couplings, and `vmap` it. It gives the
# overlap `q = mean(m²)`, the response to a uniform field, and the spin-glass
# susceptibility `Σ χ_ij² / N`. A draw with no valid TAP solution gives NaN, and leaves
# the others alone.


# %%
def measure(key, T):
    model = mf.models.sk(key, n, beta=1 / T, field=field)
    m = magnetization(model.theta, model)
    chi = jax.jacobian(magnetization)(model.theta, model)
    return jnp.array([jnp.mean(m**2), chi.sum() / n, jnp.sum(chi**2) / n])


ensemble = jax.jit(jax.vmap(measure, (0, None)))
keys, temperatures = jax.random.split(key, 100), np.linspace(0.4, 2, 17)
results = np.array([ensemble(keys, T) for T in temperatures])
valid = np.isfinite(results).all(axis=2).mean(axis=1)
mean, stderr = results.mean(axis=1), results.std(axis=1) / len(keys) ** 0.5

# %% [markdown]
# Replica theory gives the same three at N → ∞, and is differentiable too. Its
# spin-glass susceptibility diverges at the de Almeida-Thouless (AT) temperature, where
# the replicon vanishes.


# %%
@jax.jit
def theory(T):
    state = mf.replica.sk(T, field)
    uniform = jax.grad(lambda h: mf.replica.sk(T, h).m)(field)
    return jnp.array([state.q, uniform, 1 / state.replicon - 1])


at_line = mf.replica.sk_at_temperature(field)
grid = np.linspace(at_line + 0.03, 2, 100)
curves = np.array([theory(T) for T in grid])

_, panels = plt.subplots(2, 2, figsize=(8, 5), sharex=True, layout="constrained")
labels = ["overlap q", "uniform susceptibility", "spin-glass susceptibility"]
for k, (axes, label) in enumerate(zip(panels.flat, labels, strict=False)):
    axes.plot(grid, curves[:, k], color="black", lw=1, label="replica theory")
    axes.errorbar(temperatures, mean[:, k], stderr[:, k], fmt="o", ms=4, label="TAP")
    axes.set_ylabel(label)
for axes in panels.flat:
    axes.axvline(at_line, color="C3", ls=":", label="AT temperature")
panels[0, 0].legend()
panels[1, 0].set(xlabel="temperature T", yscale="log")
panels[1, 1].plot(temperatures, 100 * valid, "o-", ms=4)
panels[1, 1].set(xlabel="temperature T", ylabel="valid solutions (%)")
plt.show()

hot = temperatures > 1.05
expected = np.array([theory(T) for T in temperatures[hot]])
assert (abs(mean[hot] - expected) < 4 * stderr[hot] + 0.02 * expected).all()

# %% [markdown]
# ## Do not average the survivors
#
# The points stop where the first draw fails, since its NaN reaches the mean. Dropping
# the failures would be worse: TAP stays valid on the draws that happen to be the most
# frozen. `mf.disorder_average` counts them, and drops them only if asked.


# %%
def overlap(key):
    small = mf.models.sk(key, 128, beta=1 / 0.7, field=0.3)
    return jnp.mean(mf.solve(small, mf.TAP()).magnetization ** 2)


survivors = mf.disorder_average(overlap, key, 400, drop_failed=True)
q = mf.replica.sk(0.7, 0.3).q
print(f"{survivors.failed} of {survivors.samples} failed")
print(f"q of the rest: {survivors.mean:.3f} ± {survivors.stderr:.3f}; theory: {q:.3f}")
assert survivors.mean > q + 5 * survivors.stderr
