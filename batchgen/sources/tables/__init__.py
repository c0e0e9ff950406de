"""Lists the live files of Delta and Iceberg tables. They are then read as Parquet."""
