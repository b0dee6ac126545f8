# %% [markdown]
# # From naive mean field to TAP
#
# An Ising model has `p(s) = exp(β (½ sᵀJs + θ·s)) / Z` for spins `s = ±1`. Summing Z
# takes 2ᴺ terms. With 16 spins NumPy can do that, and so judge every approximation.

# %%
import itertools

import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import logsumexp

import jaxmf as mf

jax.config.update("jax_enable_x64", True)  # some errors here are tiny
n, rng = 16, np.random.default_rng(0)
states = np.array(list(itertools.product([-1.0, 1.0], repeat=n)))


def enumerate_states(model):
    """log Z, and the log-probability of every state."""
    J, theta = np.asarray(model.couplings.dense()), np.asarray(model.theta)
    log_weights = float(model.beta) * np.sum(states * (states @ J / 2 + theta), axis=1)
    log_z = logsumexp(log_weights)
    return log_z, log_weights - log_z


# %% [markdown]
# ## The bound
#
# Take independent spins q with means m. Their free energy F(m) obeys
# `-βF(m) = log Z - KL(q ‖ p)`, so it bounds log Z from below. Naive mean field climbs
# that bound, and ends where `m = tanh β(Jm + θ)`.

# %%
ferromagnet = mf.Ising((1 - np.eye(n)) / n, theta=0.05, beta=1.5)
log_z, log_p = enumerate_states(ferromagnet)
naive = mf.solve(ferromagnet, mf.NaiveMeanField())

log_q = np.log((1 + states * np.asarray(naive.magnetization)) / 2).sum(axis=1)
assert np.isclose(log_z - naive.log_z, np.exp(log_q) @ (log_q - log_p))

means = np.linspace(-0.99, 0.99, 100)
F = np.array([mf.variational_free_energy(ferromagnet, np.full(n, m)) for m in means])
bound = -ferromagnet.beta * F
assert bound.max() <= naive.log_z < log_z

_, axes = plt.subplots(figsize=(5.5, 3.2))
axes.axhline(log_z, color="black", label="log Z")
axes.plot(means, bound, label="the bound, −βF(m)")
axes.plot(naive.magnetization[0], naive.log_z, "o", label="naive mean field")
axes.set(xlabel="magnetisation m", ylabel="nats", xticks=[-1, -0.5, 0, 0.5, 1])
axes.legend(loc="upper left", bbox_to_anchor=(0, 0.92))
plt.show()

# %% [markdown]
# ## Linear response
#
# Independent spins have no covariance. But in the true model the covariance is also
# `(1/β) dm/dθ`, and mean field's m does respond to a field on another spin.
# `covariance()` is that derivative. TAP's is closer: it subtracts from each field the
# spin's own echo, Onsager's reaction `β m_i Σ_j J_ij² (1 - m_j²)`.

# %%
noise = np.triu(rng.normal(size=(n, n)), 1)
J, fields = (noise + noise.T) / n**0.5, rng.normal(0, 0.5, n)
glass = mf.Ising(J, fields, beta=0.6)
exact = np.cov(states.T, aweights=np.exp(enumerate_states(glass)[1]), ddof=0)
pairs, error = np.triu_indices(n, 1), {}

_, axes = plt.subplots(figsize=(5.5, 3.6))
axes.axline((0, 0), slope=1, color="black", lw=1, label="exact")
axes.axhline(0, color="gray", ls=":", label="independent spins")
for name, method in {"naive": mf.NaiveMeanField(), "TAP": mf.TAP()}.items():
    response = mf.solve(glass, method).covariance()
    error[name] = abs(response - exact)[pairs].mean()
    axes.plot(exact[pairs], response[pairs], ".", label=f"{name}, by response")
axes.set(xlabel="true covariance of a pair", ylabel="estimate")
axes.legend()
plt.show()
assert error["TAP"] < error["naive"] / 3

# %% [markdown]
# ## Two routes beyond the bound
#
# **Plefka's** route expands the free energy in β at fixed m. Its first order is naive
# mean field and its second is TAP. Each order gains a power of β, but only the first
# is a bound.
#
# **Field theory** trades the spins for Gaussian fields (Hubbard-Stratonovich), and
# expands the integral about its saddle. The saddle is naive mean field again. One loop,
# the Gaussian fluctuations round it, has TAP's β² term and so TAP's order.

# %%
methods = {
    "naive": mf.NaiveMeanField(),
    "TAP": mf.TAP(),
    "Plefka, order 3": mf.Plefka(3),
    "one loop": mf.SaddlePoint(loops=1),
}
saddle = mf.solve(glass, mf.SaddlePoint(loops=0))
assert np.isclose(saddle.log_z, mf.solve(glass, methods["naive"]).log_z)


def errors(models, methods):
    """Each method's error in log Z, for each model."""
    exact = np.array([enumerate_states(model)[0] for model in models])
    return {
        name: abs(np.array([mf.solve(model, method).log_z for model in models]) - exact)
        for name, method in methods.items()
    }


betas = np.geomspace(0.003, 0.3, 9)
error = errors(
    [mf.Ising(J, fields / beta, beta) for beta in betas], methods
)  # βθ fixed

_, axes = plt.subplots(figsize=(5.5, 3.6))
for name, order, style in zip(methods, [2, 3, 4, 3], ["o-"] * 3 + ["x--"], strict=True):
    slope = np.polyfit(np.log(betas[:3]), np.log(error[name][:3]), 1)[0]
    assert abs(slope - order) < 0.15
    axes.loglog(betas, error[name], style, label=f"{name}: slope {slope:.1f}")
axes.set(xlabel="inverse temperature β", ylabel="error in log Z")
axes.legend()
plt.show()

# %% [markdown]
# ## When each is exact
#
# - **Naive mean field** needs fields that do not fluctuate: many couplings of size 1/N.
# - **TAP** allows Gaussian fluctuations: many independent couplings of size 1/√N, in
#   the hot phase.
# - **Belief propagation** allows any couplings, but no loops.
#
# So an error falls with N where its method suits the couplings, and stays where it does
# not. A smaller system here is padded with free spins, which add no error, so that
# every size shares one compiled program.

# %%
methods = {"naive": mf.NaiveMeanField(), "TAP": mf.TAP(), "BP": mf.BeliefPropagation()}
sizes, draws = np.array([4, 6, 8, 12, 16]), 20
upper_triangles = {
    "Curie-Weiss: J = 1/N": lambda k: np.ones((k, k)) / k,
    "SK: J = ±1/√N": lambda k: rng.choice([-1, 1], (k, k)) / k**0.5,
    "chain: J = ±1": lambda k: np.diag(rng.choice([-1.0, 1.0], k - 1), 1),
}


def error_per_spin(upper_triangle, size):
    halves = [np.triu(upper_triangle(size), 1) for _ in range(draws)]
    models = [mf.Ising(np.pad(U + U.T, (0, n - size)), 0.5, 0.5) for U in halves]
    return [error.mean() / size for error in errors(models, methods).values()]


_, panels = plt.subplots(1, 3, figsize=(8.5, 3), sharey=True, layout="constrained")
curves = []
for axes, (title, couplings) in zip(panels, upper_triangles.items(), strict=True):
    curves.append(np.array([error_per_spin(couplings, size) for size in sizes]))
    for curve, name, style in zip(curves[-1].T, methods, "osx", strict=True):
        axes.semilogy(sizes, curve, style + "-", label=name)
    axes.set(title=title, xlabel="spins N", xticks=sizes, ylim=(5e-4, 0.15))
panels[2].text(4, 7e-4, "BP: zero, to rounding", color="C2")
panels[0].set_ylabel("error in log Z, per spin")
panels[0].legend()
plt.show()

curie_weiss, sk, chain = curves  # each has a row for a size, and a column for a method
assert curie_weiss[-1, 0] < curie_weiss[0, 0] / 2
assert sk[-1, 0] > sk[0, 0]
assert sk[-1, 1] < sk[0, 1] / 2
assert chain[:, 2].max() < 1e-9
