# %% [markdown]
# # Contacts from a sequence family
#
# Residues that touch in a fold must change together as the family evolves. Here we
# plant contacts in a Potts model, draw a family from it, and find them again. The
# columns' correlations alone mislead, since they also spread along chains of contacts.

# %%
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import rel_entr

import jaxmf as mf
from jaxmf.plot import contact_figure

length, letters = 40, np.array(list("ACDEFGHIKLMNPQRSTVWY"))
rng, q = np.random.default_rng(0), len(letters)

# %% [markdown]
# ## A family
#
# The fold has three strands, each paired with the others. A contact favours certain
# pairs of letters, strongly between some strands and weakly between others.

# %%
k = np.arange(10)
edges = np.vstack([np.c_[k, 24 - k], np.c_[24 - k, 30 + k], np.c_[k[:5], 25 + k[:5]]])
strengths = np.repeat([3.0, 3.0, 1.6], [10, 10, 5])
blocks = np.stack([x * rng.permutation(np.eye(q)) for x in strengths])
teacher = mf.Potts(
    mf.SparseBlocks(edges, blocks, length), rng.normal(0, 0.5, (length, q))
)
states = np.asarray(mf.sample(teacher, jax.random.key(0), 3000).states)

path = Path(tempfile.mkdtemp()) / "family.fasta"
path.write_text(
    "".join(f">s{k}\n{''.join(x)}\n" for k, x in enumerate(letters[states]))
)
family = mf.read_alignment(path)
print(family)

# %% [markdown]
# ## Direct couplings, against mutual information
#
# The first and third strands never touch, but both follow the second. Mutual
# information ranks those pairs above the weak contacts. The model explains them away.

# %%
x = np.eye(q)[states].reshape(len(states), -1)
joint = (x.T @ x / len(x)).reshape(length, q, length, q)
p = x.mean(axis=0).reshape(length, q)
fit = mf.fit(family)
scores = {
    "mutual information": rel_entr(joint, np.multiply.outer(p, p)).sum(axis=(1, 3)),
    "mean-field DCA": mf.fit(family, "naive").contact_scores(),
    "pseudolikelihood": fit.contact_scores(),
}

touching, (i, j) = np.zeros((length, length), bool), np.triu_indices(length, 5)
touching[tuple(np.sort(edges).T)] = True
count, precision = touching[i, j].sum(), {}
_, axes = plt.subplots(figsize=(5.5, 3.2))
for name, matrix in scores.items():
    hits = touching[i, j][np.argsort(-matrix[i, j])][:count]
    axes.plot(1 + np.arange(count), hits.cumsum() / (1 + np.arange(count)), label=name)
    precision[name] = hits.mean()
axes.set(xlabel="pairs taken, best first", ylabel="share that are contacts")
axes.legend()
plt.show()
print({name: f"{share:.0%}" for name, share in precision.items()})
assert precision["pseudolikelihood"] > max(0.9, precision["mutual information"])

# %%
contact_figure(fit)

# %% [markdown]
# ## Mutations
#
# The model also scores every single change to a sequence. Its predictions follow the
# true changes in log-probability, with noise from the many pairs that do not touch.

# %%
predicted = fit.mutation_effects(family.sequences()[0])[letters].to_numpy().ravel()
true = mf.learning.mutation_effects(teacher, states[0]).ravel()
_, axes = plt.subplots(figsize=(3.6, 3.2))
axes.plot(true, predicted, ".", markersize=3)
axes.set(xlabel="true effect", ylabel="predicted effect")
plt.show()
correlation = np.corrcoef(true, predicted)[0, 1]
print(f"correlation: {correlation:.2f}")
assert correlation > 0.7
