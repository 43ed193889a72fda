"""A robust rule of one's own: the mean of the half of the updates that lie nearest to their median."""

from widefed.algorithms import FedAvg


class NearestHalf(FedAvg):
    reads_messages = True

    def server_update(self, server, aggregate):
        updates = server.messages["update"]  # A row for each client whose message was accepted.
        distances = (updates - updates.median(dim=0).values).norm(dim=1)
        nearest = distances.topk((len(updates) + 1) // 2, largest=False).indices
        return server.weights + server.lr * updates[nearest].mean(dim=0), server.state
