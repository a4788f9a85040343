"""`kvtier bench soak`: conversations on engines that verify their KV, under faults."""
