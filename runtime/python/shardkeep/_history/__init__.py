"""Job-wide tables of rows, such as the historical embeddings of a graph network."""
