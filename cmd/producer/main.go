// Command producer publishes a file, a pipe, a sensor or a test pattern as a stream. It is `penstock produce` built alone.
package main

import (
	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/produce"
)

func main() { command.Main(produce.Command("producer")) }
