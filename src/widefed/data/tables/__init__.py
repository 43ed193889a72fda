"""Reading tables: finding the cells, inferring each column's kind, and encoding the columns for a model."""
