"""
Can clients train without a server?
===================================

Under gossip, each client averages its weights with its neighbours' in a graph. Here 16 clients each hold
about two digits. Each has two neighbours on the ring, and seven on the exponential graph.
"""

import widefed

algorithms = ["fedavg", "gossip:topology=ring", "gossip:topology=exponential"]
sweep = widefed.sweep(
    model="linear",
    partition="shards",
    clients=16,
    per_round="all",
    weighting="uniform",
    lr=0.2,
    rounds=30,
    vary={"algorithm": algorithms, "seed": range(10)},
)
sweep.plot().show()

table = sweep.table.set_index("algorithm")
table["megabytes"] = (table["bytes_up"] + table["bytes_down"]) / 1e6
print(table[["test_accuracy", "megabytes"]].round(3))

# %%
# They can. On the exponential graph, the mean of the clients' models learns about as fast as under FedAvg,
# for 3.5 times the bytes. The ring sends as many bytes as FedAvg, and learns more slowly. All three have the
# same learning rate here. :doc:`/docs/gossip` tunes each, and adds gradient tracking.

# sphinx_gallery_start_ignore
fedavg, ring, exponential = table.itertuples()
assert abs(exponential.test_accuracy - fedavg.test_accuracy) < 0.01
assert ring.test_accuracy + ring.test_accuracy_margin < fedavg.test_accuracy
assert (ring.megabytes, round(exponential.megabytes / fedavg.megabytes, 1)) == (fedavg.megabytes, 3.5)
# sphinx_gallery_end_ignore
