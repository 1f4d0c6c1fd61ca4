import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;

/**
 * Pays an order and writes its event, in one transaction.
 *
 * <pre>
 * mvn dependency:copy-dependencies
 * JDBC_URL='jdbc:postgresql://HOST/DATABASE?user=USER' java -cp 'target/dependency/*' Writer.java
 * </pre>
 */
public final class Writer {
  private static final String INSERT =
      """
      INSERT INTO outbox.events (topic, key, payload, headers)
      VALUES ('orders', ?, ?, jsonb_strip_nulls(jsonb_build_object('type', 'OrderPaid', 'traceparent', ?::text)))
      RETURNING id
      """;

  private Writer() {}

  static String payOrder(Connection connection, int orderId, String traceparent)
      throws SQLException {
    connection.setAutoCommit(false);
    // RETURN_GENERATED_KEYS would return every column, and the writer role cannot SELECT them all.
    try (var update = connection.prepareStatement("UPDATE orders SET status = 'paid' WHERE id = ?");
        var insert = connection.prepareStatement(INSERT)) {
      update.setInt(1, orderId);
      update.executeUpdate();
      insert.setString(1, Integer.toString(orderId));
      insert.setString(2, "{\"status\": \"paid\"}");
      insert.setString(3, traceparent);
      var inserted = insert.executeQuery();
      inserted.next();
      var eventId = inserted.getString("id");
      connection.commit();
      return eventId;
    } catch (SQLException error) {
      connection.rollback();
      throw error;
    }
  }

  static void main() throws SQLException {
    try (var connection = DriverManager.getConnection(System.getenv("JDBC_URL"))) {
      IO.println(payOrder(connection, 42, System.getenv("TRACEPARENT")));
    }
  }
}
