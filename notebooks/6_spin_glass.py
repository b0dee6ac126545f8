# %% [markdown]
# # The spin-glass phase
#
# Below T = 1 the Sherrington-Kirkpatrick (SK) model freezes, into one of many states
# that no symmetry relates. This notebook follows it from where TAP breaks down, through
# the overlaps between those states, to the ground state.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxmf as mf
from jaxmf.plot import disconnectivity_figure

key, n = jax.random.key(0), 32
keys, T = jax.random.split(key, 24), np.linspace(0.3, 1.5, 13)

# %% [markdown]
# ## TAP breaks down
#
# One run of parallel tempering gives a sample's true averages at every temperature.
# TAP matches them while it is warm. In the cold it finds no valid solution from its
# usual start, and says so.


# %%
@jax.vmap
def simulate(key):
    model = mf.models.sk(key, n)
    run = mf.thermodynamics(model, jax.random.fold_in(key, 1), 1 / T, count=1024)
    return run, mf.sweep(model, mf.TAP(), 1 / T[::-1], throw=False).log_z[::-1]


runs, tap_log_z = simulate(keys)
assert runs.ok.all()
valid = np.isfinite(tap_log_z).mean(axis=0)
assert valid[-1] == 1
assert valid[0] < 0.5
assert abs(tap_log_z - runs.mean.log_z)[:, -1].mean() < 0.01 * n

_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
left.plot(T, 100 * valid, "o-")
left.set(xlabel="temperature T", ylabel="samples that TAP solves (%)")
right.plot(T, -T * runs.mean.log_z.mean(axis=0) / n, "o", label=f"tempering, N = {n}")
right.plot(T, mf.replica.parisi(T).free_energy, "k-", label="Parisi, N → ∞")
right.set(xlabel="temperature T", ylabel="free energy per spin")
right.legend()
plt.show()

# %% [markdown]
# ## The overlap distribution
#
# The overlap `q = Σ s_i s'_i / N` compares two independent copies of one sample. In a
# paramagnet it is near zero. In the glass each sample has peaks of its own, one for
# each pair of states, and their average keeps weight all the way between ±q.

# %%
q, p = runs.overlaps, runs.mean.overlap_distribution * n / 2  # as a density

_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.3), layout="constrained")
left.plot(q, p[:4, 1].T)
left.set(xlabel="overlap q", ylabel="P(q)", title=f"Four samples at T = {T[1]:.1f}")
for k in 1, 4, 7, 12:
    right.plot(q, p[:, k].mean(axis=0), label=f"T = {T[k]:.1f}")
right.set(xlabel="overlap q", title="The average over samples")
right.legend()
plt.show()

# %% [markdown]
# Integrating by parts over Gaussian couplings ties the energy to the overlap, at any
# size: `E / N = -(1 - <q²>) / 2T`, averaged over samples. That checks the simulation.

# %%
gap = runs.mean.energy / n + (1 - runs.mean.overlap_squared) / (2 * T)
assert (abs(gap.mean(axis=0)) < 4 * gap.std(axis=0) / len(keys) ** 0.5).all()

# %% [markdown]
# ## Many valleys
#
# A disconnectivity graph joins the local minima at the energy that must be climbed to
# pass between them. Without a field, each minimum has a mirror image.

# %%
landscape = mf.energy_landscape(mf.models.sk(key, 16))
assert landscape.basin_sizes.sum() == 2**16
disconnectivity_figure(landscape, "An SK model of 16 spins")

# %% [markdown]
# ## The ground state
#
# The lowest energy per spin approaches Parisi's value as `N^(-2/3)`.

# %%
sizes, averages = np.array([24, 48, 96]), []
for size in sizes.tolist():

    def energy(key, size=size):
        model, noise = mf.models.sk(key, size), jax.random.fold_in(key, 1)
        return mf.ground_state(model, noise, runs=16, sweeps=2 * size).energy / size

    averages.append(mf.disorder_average(energy, key, 30_000 // size))
mean, stderr = jnp.array([average[:2] for average in averages]).T
x = sizes ** (-2 / 3)
slope, limit = np.polyfit(x, mean, 1, w=1 / stderr)
parisi = mf.replica.parisi(0.0).free_energy
assert abs(limit - parisi) < 0.008

_, axes = plt.subplots(figsize=(5.5, 3.5))
axes.errorbar(x, mean, stderr, fmt="o", label="ground states")
axes.axline((0, limit), slope=slope, color="gray", label=f"fit: {limit:.3f} at N → ∞")
axes.plot(0, parisi, "k*", markersize=10, label=f"Parisi: {parisi:.3f}")
axes.set(xlabel="N^(-2/3)", ylabel="energy per spin")
axes.legend()
plt.show()
