"""A small intermediate representation (IR) of one client's step, which a renderer turns into kernels.

A `Program` is a list of stages. A stage visits every point of a shape, evaluates elementwise expressions of
strided loads there, may reduce them over some axes, and stores the results. A matrix product and a
convolution are such stages too: the sum of a product of two loads.
"""
