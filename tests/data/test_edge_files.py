"""Files of edges, as people and libraries save them."""

import pandas as pd
import pytest

from widefed.data.edges import read_edges
from widefed.errors import InputError

NUMBERS, SITES = ["0", "1", "2"], ["New York", "Zürich", "Paris, TX"]


def edges_in(text, names, folder):
    (path := folder / "edges.txt").write_bytes(text.encode() if isinstance(text, str) else text)
    return read_edges(path, names).tolist()


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("0,1\n1,2", NUMBERS),
        ("\ufeffsource;target\r\n0;1\r\n;\r\n1;2\r\n", NUMBERS),
        ("# A path\n 0   1 \n1 2\n", NUMBERS),
        ("0 1 {}\n1 2 {}\n", NUMBERS),
        ("0.000000e+00 1.000000e+00\n1.000000e+00 2.000000e+00\n", NUMBERS),
        (",a,b\n0,0,1\n1,1,2\n", NUMBERS),
        ("Id,Source,Target,Type,Weight\n7,0,1,Undirected,1\n8,1,2,Undirected,1\n", NUMBERS),
        ('Our network\n\nsite a, site b\nnew york, Zürich\nZu\u0308rich, "Paris, TX"\n', SITES),
        (",0,1\n0,0,1\n1,1,2\n", NUMBERS),
        (",0,1\n,1,2\n", NUMBERS),
        ('0,1\nNew York,Zürich\nZürich,"Paris, TX"\n', SITES),
        ("from_site;to_site\nNew York;Zürich\nZürich;Paris, TX\n", SITES),
        ("New York\tZürich\nZürich\tParis, TX\n", SITES),
    ],
)
def test_the_same_path_in_many_forms(text, names, tmp_path):
    assert edges_in(text, names, tmp_path) == [[0, 1], [1, 2]]


def test_a_workbook(tmp_path):
    pd.DataFrame({"from": [0, 1], "to": [1, 2]}).to_excel(tmp_path / "edges.xlsx")
    assert read_edges(tmp_path / "edges.xlsx", NUMBERS).tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("1,2\n2,3\n", "Row 2 of .* unknown client, '3'. The run has 3 clients: '0', '1', '2'"),
        ("8,9\n0,1\n", "Row 1 of .* unknown client, '8'"),
        ("from,to\nRome,Oslo\n", "Row 2 of .* unknown client, 'Rome'"),
        ("0,1,0\n1,0,1\n0,1,0\n", "two clients of one edge, but has 3 values"),
        ("0,1\n#N/A,2\n", "Row 2 of .* unknown client, '#N/A'"),
        ("0,1\n2\n", "Row 2 of .* has 1 value"),
        ("source,target,weight\n0,1,0.5\n1,2,0.1\n", "weights its edges"),
        ("0,1\n1,2\n2,0\n", "Row 1 of .* may be an edge between clients 0 and 1, or the header"),
        ("from,to\nRome,Oslo\n0,1\n", "Row 2 of .* unknown client, 'Rome'"),
        ("source,target\n", "lists no edges"),
        ("", "lists no edges"),
        ("0,1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_fault_is_named(text, reason, tmp_path):
    with pytest.raises(InputError, match=reason):
        edges_in(text, NUMBERS, tmp_path)


@pytest.mark.parametrize("text", ["0,1\n1,0\n1,2\n2,0\n", "source,target\n0,1\n1,2\n2,0\n"])
def test_a_first_row_of_0_and_1_is_read_where_it_leaves_no_doubt(text, tmp_path):
    assert {frozenset(pair) for pair in edges_in(text, NUMBERS, tmp_path)} == {
        frozenset(pair) for pair in ((0, 1), (1, 2), (2, 0))
    }


@pytest.mark.parametrize("first", ["Nrth 1,Nrth 2", "N1,Sth", "site a,site b\nNrth 1,Suoth"])
def test_a_first_edge_with_both_names_misspelt_is_not_taken_for_a_header(first, tmp_path):
    with pytest.raises(InputError, match="may be a header, or an edge between unknown clients: 'N"):
        edges_in(f"{first}\nNorth 2,South\nSouth,North 1\n", ["North 1", "North 2", "South"], tmp_path)
