# %% [markdown]
# # The Hopfield model: recall, capacity and the phase diagram
#
# Hebb's rule `J = Σ ξ ξᵀ / N` stores P patterns ξ of N spins as minima of the energy.
# The load is `α = P / N`, and the overlap m of a state with a pattern is 1 for perfect
# recall.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import erf

import jaxmf as mf

n, key, rng = 1600, jax.random.key(0), np.random.default_rng(0)

# %% [markdown]
# ## Recall
#
# Store three pictures among 77 random patterns, flip 30% of each one's pixels, and let
# every spin follow its field.

# %%
x, y = np.mgrid[:40, :40] - 19.5
waves = [np.sin(np.hypot(x, y) / 1.5), np.sin((x + y + 1) / 3), np.sin(x * y / 40)]
pictures = np.where(np.reshape(waves, (3, n)) > 0, 1, -1)
network = mf.models.hebb(np.vstack([pictures, rng.choice([-1, 1], (77, n))]))

cues = pictures * rng.choice([1, -1], pictures.shape, p=[0.7, 0.3])
recalled = mf.recall(network, cues)
assert (recalled.spins == pictures).mean() > 0.999

_, panels = plt.subplots(1, 6, figsize=(8, 1.7), layout="constrained")
shown = np.stack([cues, recalled.spins], axis=1).reshape(6, 40, 40)
for axes, image, title in zip(panels, shown, ["cue", "recalled"] * 3, strict=True):
    axes.imshow(image, cmap="gray")
    axes.set(title=title, xticks=[], yticks=[])
plt.show()

# %% [markdown]
# ## Capacity
#
# The other patterns act as noise. Replica theory says that recall stays nearly perfect
# up to a capacity, and then collapses. At T = 0 the capacity is the peak of one curve,
# which checks the solver.

# %%
capacity = mf.replica.hopfield_capacity(0.0)
u = np.linspace(1, 2, 10_000)
peak = np.max(erf(u) / u - 2 * np.exp(-(u**2)) / np.sqrt(np.pi)) ** 2 / 2
assert abs(capacity - peak) < 1e-5
print(f"capacity: {capacity:.4f} patterns a spin")

# %% [markdown]
# Start simulated networks at their own patterns, and see where they go. Patterns beyond
# the load get no weight, so that every load shares one compiled program.


# %%
@jax.jit
def simulate(key, alpha, temperature):
    """The overlap with each of 8 patterns, after 100 sweeps."""
    disorder, noise = jax.random.split(key)
    patterns = jax.random.rademacher(disorder, (n // 5, n))
    weights = (jnp.arange(len(patterns)) < jnp.round(alpha * n)) / n
    network = mf.Ising(mf.LowRank(patterns.T, weights))
    end = mf.recall(network, patterns[:8], temperature=temperature, key=noise)
    return jnp.diagonal(end.overlaps)


loads, keys = np.linspace(0.01, 0.2, 20), jax.random.split(key, 2)
overlaps = np.array([np.ravel([simulate(k, a, 0.0) for k in keys]) for a in loads])
alpha = np.linspace(0, capacity, 200)
theory = mf.replica.hopfield(alpha, 0.0).m

_, axes = plt.subplots(figsize=(5.5, 3.5))
axes.plot(alpha, theory, color="black", label="replica theory, N → ∞")
axes.plot([capacity, capacity, 0.2], [theory[-1], 0, 0], ":", color="black")
dots = axes.plot(loads, overlaps, "C0.", alpha=0.3)
dots[0].set_label(f"one recall, N = {n}")
axes.set(xlabel="load α = P / N", ylabel="final overlap m", xticks=np.arange(5) / 20)
axes.legend(loc="lower left")
plt.show()

safe = loads < 0.115
assert np.allclose(overlaps[safe].mean(1), np.interp(loads[safe], alpha, theory), 0.02)
assert np.median(overlaps[-1]) < 0.5

# %% [markdown]
# A finite network rounds the jump, recalls somewhat past the capacity, and keeps a
# remnant of its start.
#
# ## The phase diagram
#
# Thermal noise lowers the capacity. Below the dashed line the patterns are the states
# of lowest free energy. Between the lines they are metastable, above a spin glass.

# %%
T = 0.999 * np.linspace(0, 1, 200) ** 2
capacities = mf.replica.hopfield_capacity(T)
first_order = mf.replica.hopfield_first_order_line(T).alpha
alpha = 0.2 * np.linspace(0, 1, 200) ** 2

grid = np.array([(a, t) for a in loads[::2] for t in np.arange(0.1, 1, 0.2)])
share = np.array([np.mean(simulate(key, a, t) > 0.6) for a, t in grid])

figure, axes = plt.subplots(figsize=(6.5, 4.2))
axes.plot(alpha, mf.replica.hopfield_glass_temperature(alpha), "C1")
axes.plot(capacities, T, "C0", first_order, T, "C0--")
axes.fill_betweenx(T, capacities, alpha=0.15)
dots = axes.scatter(*grid.T, c=100 * share, cmap="Greys", edgecolors="black", zorder=3)
figure.colorbar(dots, label="simulated patterns recalled (%)")
axes.set_xticks(np.arange(5) / 20)
axes.text(0.01, 1.35, "paramagnet")
axes.text(0.1, 1.05, "spin glass")
axes.text(0.005, 0.18, "retrieval")
axes.text(0.06, 0.18, "metastable")
axes.set(xlabel="load α = P / N", ylabel="temperature T", xlim=(0, 0.2), ylim=(0, 1.5))
plt.show()

margin = grid[:, 0] - np.interp(grid[:, 1], T, capacities)
assert share[margin < -0.02].mean() > 0.95
assert share[margin > 0.04].mean() < 0.05
