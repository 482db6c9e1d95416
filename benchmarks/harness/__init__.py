"""What the suites share: clocks, the table, peers and workloads."""
