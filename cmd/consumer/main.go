// Command consumer receives a stream's frames, and writes, processes or verifies them. It is `penstock consume` built alone.
package main

import (
	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/consume"
)

func main() { command.Main(consume.Command("consumer")) }
