// Package stagekit holds code that the built-in stages share. It uses only the public API of package pipeline.
//
//   - source.go has the options that every source takes, and timeline.go the capture times of a recording.
//   - input.go checks a stage's input, and transform.go makes the handler of a one-frame-in, one-frame-out processor.
//   - file.go and snapshot.go write output files that stay readable after a failure.
//   - text.go reads a user's text files, and attrs.go encodes and decodes the attributes of a stream format.
package stagekit

// IQKind is the value of radar.IQKind. It is defined here so that package stages can use it without importing radar.
const IQKind = "iq"

// Apply returns config after applying functional options to it.
func Apply[Config any, Option ~func(*Config)](config Config, options []Option) Config {
	for _, option := range options {
		option(&config)
	}
	return config
}
