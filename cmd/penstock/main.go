// Command penstock holds the tools that go with a stream: a demo, a NATS server and a benchmark.
package main

import "github.com/penstock-go/penstock/internal/cli"

func main() { cli.Main(cli.Penstock()) }
