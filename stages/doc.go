// Package stages provides the pipeline stages that work on frames of any kind.
//
//   - [Publish] and [Subscribe] carry a stream between processes and hosts.
//   - [ToGPU] and [ToHost] copy frames to and from a GPU, and [Kernel] runs your own CUDA kernel on them.
//   - [Filter] selects frames, [Batch] groups them, and [Align] joins several inputs by capture time.
//   - [WriteNPZ], [WriteNPY], [WriteJSONL] and [WriteRaw] write frames to a file.
//   - [Pattern] generates test frames, and [Verify] checks them.
//
// The subpackages video, radar and capture provide the stages for particular sensors and file formats.
package stages
