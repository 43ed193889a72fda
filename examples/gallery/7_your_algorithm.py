"""
Is the sign of an update enough?
================================

An algorithm of your own overrides only the methods that its idea changes. In this one, a client sends just
the sign of each entry of its update, which one bit could hold. The server steps along the mean of those
signs.
"""

import widefed
from widefed.algorithms import FedAvg


class Signs(FedAvg):
    default_server_lr = 0.01

    def client_update(self, client, trained):
        return {"update": (trained - client.start).sign()}


sweep = widefed.sweep(
    model="linear",
    rounds=40,
    vary={"algorithm": ["fedavg", Signs()], "partition": ["iid", "shards"], "seed": range(10)},
)
sweep.plot().show()

# %%
# On IID clients, the signs come within a few points of FedAvg. On clients that each hold about two digits,
# they fail at this step size, while FedAvg does not. So test a new idea on skewed data too.
# :doc:`/docs/your-algorithm` lists the methods that you can override.

# sphinx_gallery_start_ignore
fedavg_iid, fedavg_skewed, signs_iid, signs_skewed = sweep.table["test_accuracy"]
assert signs_iid > fedavg_iid - 0.03
assert signs_skewed < 0.6 < 0.9 < fedavg_skewed
# sphinx_gallery_end_ignore
