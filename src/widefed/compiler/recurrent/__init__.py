"""LSTM, GRU and RNN layers, whose loop over time is one operation of a graph in each pass."""
