"""The selective scan of Mamba-1, in which every entry of the state has its own decay."""
