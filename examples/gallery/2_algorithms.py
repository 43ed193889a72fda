"""
Which algorithm copes with skewed data?
=======================================

Each of 20 clients holds about two digits, and four clients take part in a round. We first choose each
algorithm's learning rate on validation rows, so that none loses only because of a poor one.
"""

import widefed

job = {"model": "linear", "partition": "shards", "clients": 20, "per_round": 4, "local_epochs": 2}
job |= {"rounds": 30, "validation": 0.1}
algorithms = ["fedavg", "fedprox:mu=0.1", "scaffold"]

tuning = widefed.sweep(**job, vary={"algorithm": algorithms, "lr": [0.1, 0.3, 1], "seed": range(3)})
print(tuning.table.pivot(index="algorithm", columns="lr", values="validation_accuracy").round(3))

# %%
# A learning rate of 0.3 is the best for each, or within a point of it. We compare them there, on new seeds.

sweep = widefed.sweep(**job, lr=0.3, vary={"algorithm": algorithms, "seed": range(10, 20)})
sweep.plot().show()

# %%
# SCAFFOLD learns faster than FedAvg and ends higher, but it sends twice the bytes in each round. At this
# ``mu``, FedProx cannot be told apart from FedAvg. :doc:`/docs/algorithms` has a larger comparison, on MNIST.

# sphinx_gallery_start_ignore
tuned = tuning.table.pivot(index="algorithm", columns="lr", values="validation_accuracy")
assert (tuned[0.3] > tuned.max(axis=1) - 0.01).all()
fedavg, fedprox, scaffold = sweep.table.itertuples()
assert scaffold.test_accuracy > fedavg.test_accuracy + fedavg.test_accuracy_margin
assert scaffold.rounds_to_target < fedavg.rounds_to_target
assert abs(fedprox.test_accuracy - fedavg.test_accuracy) < fedavg.test_accuracy_margin
# sphinx_gallery_end_ignore
