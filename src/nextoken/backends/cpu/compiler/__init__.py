"""From a plan to a table of kernel calls: lowering, fusion into jobs, and the placement of barriers and buffers."""
