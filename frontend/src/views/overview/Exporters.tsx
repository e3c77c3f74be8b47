/** How delivery is going. */
import { Badge, Table } from "@mantine/core";
import { useStatus } from "../../api/hooks";
import type { Status } from "../../api/types";
import { Card, FigureHeads } from "../../components/Layout";
import { Sentence, Show } from "../../components/States";
import { count, counted, plain } from "../../format";

function health({ failing, backlog, rejected, dropped }: Status["exporters"][number]): [colour: string, name: string] {
  if (failing) return ["red", "failing"];
  if (rejected || dropped) return ["orange", "some lost"];
  return backlog ? ["indigo", "behind"] : ["teal", "up to date"];
}

function Delivery({ status: { exporters, hosts } }: { status: Status }) {
  const notices = [...new Set(hosts.flatMap((host) => host.notices))];
  return (
    <>
      {!exporters.length && (
        <p className="dim">
          This run has no exporter, so it is kept only on disk. <code>otel-rollout export --to mlflow</code> sends it
          on.
        </p>
      )}
      <Table className="rows" hidden={!exporters.length}>
        <thead>
          <tr>
            <th>Exporter</th>
            <th>Host</th>
            <th>Health</th>
            <FigureHeads names={["Sent", "Waiting", "Rejected", "Dropped"]} />
          </tr>
        </thead>
        <tbody>
          {exporters.map((each, at) => (
            <tr key={at}>
              <td className="wrap">
                {plain(each.destination)}
                {each.last_error && (
                  <div className={each.failing ? "error" : "dim"}>Last error: {plain(each.last_error)}</div>
                )}
              </td>
              <td>{plain(each.host)}</td>
              <td className="nowrap">
                <Badge color={health(each)[0]}>{health(each)[1]}</Badge>
              </td>
              {[each.sent, each.backlog, each.rejected, each.dropped].map((value, column) => (
                <td key={column} className="figure">
                  {count(value)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </Table>
      {hosts.map(
        ({ host, dropped, damaged }) =>
          dropped + damaged > 0 && (
            <p key={host} className="error">
              {plain(host)} dropped {counted(dropped, "span")}, and has {counted(damaged, "damaged record")}.
            </p>
          ),
      )}
      {notices.length > 0 && (
        <details>
          <summary>{counted(notices.length, "message")} from earlier in the run</summary>
          {notices.map((notice) => (
            <p key={notice}>
              <Sentence text={notice} />
            </p>
          ))}
        </details>
      )}
    </>
  );
}

export function Exporters({ run }: { run: string }) {
  return (
    <Card title="Exporters">
      <Show answer={useStatus(run)}>{(status) => <Delivery status={status} />}</Show>
    </Card>
  );
}
