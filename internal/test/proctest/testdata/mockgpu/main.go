// Mockgpu is penstock with a mock GPU. It also has the subcommands producer and consumer, so that a test can put
// "mockgpu" before any command line.
package main

import (
	"github.com/penstock-go/penstock/internal/cli"
	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/consume"
	"github.com/penstock-go/penstock/internal/cli/produce"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
)

func main() {
	cuda.Install(cudatest.New())
	root := cli.Penstock()
	root.AddCommand(produce.Command("producer"), consume.Command("consumer"))
	command.Main(root)
}
