// Command penstock produces and consumes streams, runs a NATS server, and has the tools to check and measure them.
package main

import (
	"github.com/penstock-go/penstock/internal/cli"
	"github.com/penstock-go/penstock/internal/cli/command"
)

func main() { command.Main(cli.Penstock()) }
