// Package stages holds the general stages of a pipeline: [Publish] and [Subscribe], which carry a
// stream between processes and hosts, copies to and from a GPU, and a test pattern with its verifier.
//
// Its children video, radar and capture hold the stages that know what frames mean.
package stages
