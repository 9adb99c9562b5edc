// Fakegpu is penstock with a test double for its GPU.
package main

import (
	"github.com/penstock-go/penstock/internal/cli"
	"github.com/penstock-go/penstock/internal/driver/cuda"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
)

func main() {
	cuda.Install(cudatest.New())
	cli.Main(cli.Penstock())
}
