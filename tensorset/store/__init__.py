"""The dataset: a folder of immutable Parquet files."""
