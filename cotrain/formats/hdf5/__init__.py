"""HDF5 files of episodes. What differs from one family of them to the next is data, in configs/hdf5."""
