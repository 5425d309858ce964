"""A graph is right only while the Python state that `forward` read is unchanged. Guards check that on every call.

observer   sees each frame that runs during a capture, and each C call that it makes
origins    says whose frames are read, and which C calls are pure
bytecode   finds the paths that a frame's code reads
reach      follows those paths through real objects, and notes each place
places     checks the places on later calls, and undoes what the capture did to them
objects    reads and writes objects without running their own code
hooks      says which of the modules' hooks can be traced through
watch      puts these together for one run of a model
structure  gives the places that every graph depends on: submodules, tensors, modes and hooks
"""
